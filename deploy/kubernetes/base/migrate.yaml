# Migrates, renews the roles' rights, and applies the routes. Nothing else has the owner's password.
apiVersion: batch/v1
kind: Job
metadata:
  name: orchestrator-migrate
spec:
  backoffLimit: 4
  template:
    metadata:
      labels: { app.kubernetes.io/name: orchestrator-migrate }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: migrate
          image: orchestrator
          args: [migrate]
          envFrom: &as-owner
            - configMapRef: { name: orchestrator-settings }
            - secretRef: { name: orchestrator-owner }
          resources: &small
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 512Mi }
          securityContext: &locked
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
        - name: grants
          image: postgres:18
          command: [psql, --set=ON_ERROR_STOP=1, --file, /grants/grants.sql]
          args: ["$(ORCHESTRATOR_DATABASE_URL)"]
          envFrom: *as-owner
          resources: *small
          securityContext: *locked
          volumeMounts: [{ name: grants, mountPath: /grants }]
      containers:
        - name: routes
          image: orchestrator
          args: [apply, /routes/routes.toml]
          envFrom: *as-owner
          resources: *small
          securityContext: *locked
          volumeMounts: [{ name: routes, mountPath: /routes }]
      volumes:
        - { name: grants, configMap: { name: orchestrator-grants } }
        - { name: routes, configMap: { name: orchestrator-routes } }
