# A pod that uses the store of whichever node it lands on. Apply daemonset.yaml first.
# It needs no token and no address: the directory and the group are its way in.
apiVersion: v1
kind: Pod
metadata:
  name: tensorlib-node-worker
spec:
  restartPolicy: OnFailure # which also covers starting before the node's service does
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    supplementalGroups: [10001] # the service's TENSORLIB_WRITE_GROUP
    seccompProfile: {type: RuntimeDefault}
  containers:
    # Your application goes here: any image with tensorlib installed, as any user.
    - name: worker
      image: tensorlib
      imagePullPolicy: IfNotPresent
      command:
        - python
        - -c
        - |
          import os
          import numpy, tensorlib

          store = tensorlib.connect(wait=60)
          if handle := os.environ.get("HANDLE"):
              tensor = store.attach(handle)
          else:
              tensor = store.get_or_put("weights", lambda: numpy.ones((1024, 1024)))
          print("the sum is", tensor.numpy().sum())
          print(tensor.handle)
      env:
        - {name: TENSORLIB_STORE, value: /dev/shm/tensorlib/store}
        # Set this to the handle that a pod on another node printed, and this node fetches it.
        - {name: HANDLE, value: ""}
      # Tensors are charged to the service, not to their readers.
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
    - name: tensors
      hostPath: {path: /dev/shm/tensorlib, type: Directory}
