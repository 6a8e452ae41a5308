# One store on each node, for all the pods there. Each fetches from the others what its pods use.
# It needs two secrets, and a namespace that allows hostPath volumes:
#   kubectl create secret generic tensorlib-node \
#     --from-literal=token="$(openssl rand -hex 32)" --from-literal=read-token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorlib-node
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tensorlib-node}
  # A store takes one service, so the old pod must stop first. Its tensors stay.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tensorlib-node}
    spec:
      automountServiceAccountToken: false
      # A Service named tensorlib would otherwise set TENSORLIB_PORT, to a URL.
      enableServiceLinks: false
      # Nodes with accelerators are usually tainted, and their pods need a store most.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
        - {key: sku, value: gpu, effect: NoSchedule}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the directory for root, and the service must make its store in it.
        - name: own-directory
          image: tensorlib # push the image to your registry, and name it here and below
          imagePullPolicy: IfNotPresent
          command: [chown, "10001:10001", /dev/shm/tensorlib]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: tensors, mountPath: /dev/shm/tensorlib}
      containers:
        - name: tensorlib
          image: tensorlib
          imagePullPolicy: IfNotPresent
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # With IPv6, write [$(POD_IP)], and "::" as the host.
            - {name: TENSORLIB_ADVERTISE, value: "http://$(POD_IP):8470"}
            - {name: TENSORLIB_HOST, value: 0.0.0.0}
            - {name: TENSORLIB_PEER, value: 10.244.0.0/16} # your cluster's pod network
            - {name: TENSORLIB_STORE, value: /dev/shm/tensorlib/store}
            - {name: TENSORLIB_CAPACITY, value: 8GiB}
            - {name: TENSORLIB_WRITE_GROUP, value: "10001"}
            - {name: TENSORLIB_LOG_FORMAT, value: json}
            - name: TENSORLIB_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorlib-node, key: token}
            # The only token that one node sends to another.
            - name: TENSORLIB_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorlib-node, key: read-token}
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
            requests: {cpu: 500m, memory: 9Gi}
            limits: {memory: 9Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tensors, mountPath: /dev/shm/tensorlib}
            - {name: uploads, mountPath: /tmp}
      volumes:
        # On the node's own tmpfs, so tensors outlive this pod.
        - name: tensors
          hostPath: {path: /dev/shm/tensorlib, type: DirectoryOrCreate}
        # npz, Arrow and Parquet uploads pass through a temporary file.
        - name: uploads
          emptyDir: {}
