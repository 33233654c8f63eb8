# No `replicas`, so that an apply does not undo what KEDA or `kubectl scale` has set.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator-worker
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: orchestrator-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: orchestrator-worker }
    spec:
      # --grace is above a provider's default `timeout`, and the stop's last writes take up to 20 s.
      terminationGracePeriodSeconds: 340
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: orchestrator
          args: [worker, --grace=310, --metrics-host=0.0.0.0, --metrics-port=9100]
          envFrom:
            - configMapRef: { name: orchestrator-settings }
            - secretRef: { name: orchestrator-worker }
            - secretRef: { name: orchestrator-providers }
          env: [{ name: TMPDIR, value: /scratch }]
          ports: [{ name: http, containerPort: 9100 }]
          # Only /healthz restarts it: that mends no database, and loses the work in flight.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: scratch, mountPath: /scratch }]
      volumes:
        # Images wait here when memory is short, so it is on disk.
        - { name: scratch, emptyDir: {} }
