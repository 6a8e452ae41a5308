# tensorlib beside an application, in one pod. It needs Kubernetes 1.29 or later, and a token:
#   kubectl create secret generic tensorlib --from-literal=token="$(openssl rand -hex 32)"
# To keep the names from one pod to the next, add snapshot-claim.yaml and snapshot-patch.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorlib-sidecar
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tensorlib-sidecar}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorlib-sidecar}
    spec:
      automountServiceAccountToken: false
      # A Service named tensorlib would otherwise set TENSORLIB_PORT, to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        # Not fsGroup, which would change the modes of the store's files.
        supplementalGroups: [10001]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # restartPolicy makes it a sidecar: ready before the application starts, and stopped last.
        - name: tensorlib
          image: tensorlib # push the image to your registry, and name it here and below
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          env:
            - {name: TENSORLIB_STORE, value: /dev/shm/tensorlib/store}
            - {name: TENSORLIB_CAPACITY, value: 4GiB}
            - {name: TENSORLIB_WRITE_GROUP, value: "10001"}
            - {name: TENSORLIB_LOG_FORMAT, value: json}
            - name: TENSORLIB_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorlib, key: token}
            - name: TENSORLIB_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorlib, key: read-token, optional: true}
          ports:
            - {name: tensorlib, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: tensorlib}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: tensorlib}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: tensorlib}
            timeoutSeconds: 5
            failureThreshold: 6
          # This container pays for every tensor: the capacity, and room for the service itself.
          resources:
            requests: {cpu: 250m, memory: 5Gi}
            limits: {memory: 5Gi}
          securityContext:
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tensors, mountPath: /dev/shm/tensorlib}
            - {name: uploads, mountPath: /tmp}
      containers:
        # Your application goes here: any image with tensorlib installed, as any user.
        - name: app
          image: tensorlib
          imagePullPolicy: IfNotPresent
          command:
            - python
            - -c
            - |
              import signal, sys
              import numpy, tensorlib

              signal.signal(signal.SIGTERM, lambda *_: sys.exit())
              tensor = tensorlib.connect().get_or_put("weights", lambda: numpy.ones((1024, 1024)))
              print("the sum is", tensor.numpy().sum(), flush=True)
              signal.pause()
          env:
            - {name: TENSORLIB_STORE, value: /dev/shm/tensorlib/store}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsUser: 20001
            runAsGroup: 20001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tensors, mountPath: /dev/shm/tensorlib}
      volumes:
        # It lasts as long as the pod, so tensors outlive a restart of any container.
        - name: tensors
          emptyDir: {medium: Memory, sizeLimit: 4352Mi}
        # npz, Arrow and Parquet uploads pass through a temporary file.
        - name: uploads
          emptyDir: {}
