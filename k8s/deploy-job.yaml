# The only role that creates topics or writes the catalog. Both steps are safe to repeat.
apiVersion: batch/v1
kind: Job
metadata:
  name: callyard-deploy
  labels: &labels
    app.kubernetes.io/name: callyard
    app.kubernetes.io/component: deploy
spec:
  backoffLimit: 6
  activeDeadlineSeconds: 900
  ttlSecondsAfterFinished: 300 # A Job cannot be changed, so it makes way for the next one.
  template:
    metadata:
      labels: *labels
    spec:
      restartPolicy: Never
      initContainers:
        - &step
          name: topics
          image: callyard
          args: [topics, create, --partitions, "12"]
          envFrom:
            - configMapRef: {name: callyard}
            - secretRef: {name: callyard-deploy, optional: true}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/callyard/tls, readOnly: true}
      containers: # One for each toolbox.
        - <<: *step
          name: clock
          image: callyard-clock
          args: [tools, apply, "clock:tools"]
      volumes:
        - name: tls
          secret: {secretName: callyard-deploy-tls, defaultMode: 0440, optional: true}
