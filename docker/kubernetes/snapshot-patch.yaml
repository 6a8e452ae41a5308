# For sidecar.yaml: each pod takes a snapshot when it stops, and the next starts from it.
#   kubectl apply -f snapshot-claim.yaml
#   kubectl patch deployment tensorlib-sidecar --patch-file snapshot-patch.yaml
spec:
  # The next pod must not start before the snapshot is written.
  strategy: {type: Recreate, rollingUpdate: null}
  template:
    spec:
      terminationGracePeriodSeconds: 300
      initContainers:
        # A new volume is root's, and fsGroup would change the modes of the store's files too.
        - name: own-volume
          image: tensorlib
          imagePullPolicy: IfNotPresent
          command: [chown, "10001:10001", /snapshot]
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: snapshot, mountPath: /snapshot}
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
        - name: snapshot
          persistentVolumeClaim: {claimName: tensorlib-snapshot}
