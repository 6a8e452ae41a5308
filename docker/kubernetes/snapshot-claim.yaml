# The disk for snapshot-patch.yaml: the store's capacity, and as much again for what changes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorlib-snapshot
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 9Gi}
