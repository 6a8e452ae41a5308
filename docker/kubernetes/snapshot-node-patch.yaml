# For daemonset.yaml: each pod takes a snapshot when it stops, and restores it after a reboot.
#   kubectl patch daemonset tensorlib-node --patch-file snapshot-node-patch.yaml
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 300
      initContainers:
        # The kubelet makes the directory for root.
        - name: own-volume
          image: tensorlib
          imagePullPolicy: IfNotPresent
          command: [chown, "10001:10001", /snapshot]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: snapshot, mountPath: /snapshot}
      containers:
        - name: tensorlib
          env:
            - {name: TENSORLIB_RESTORE, value: /snapshot/names} # only if the store is new
          lifecycle:
            preStop:
              exec: {command: [tensorlib, snapshot, /snapshot/names]}
          startupProbe:
            failureThreshold: 600 # it answers once the snapshot is restored
          volumeMounts:
            - {name: snapshot, mountPath: /snapshot}
      volumes:
        # On the node's disk, which needs room for the store, and for what changes in it.
        - name: snapshot
          hostPath: {path: /var/lib/tensorlib-snapshot, type: DirectoryOrCreate}
