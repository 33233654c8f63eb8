apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator-serve
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: orchestrator-serve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: orchestrator-serve }
    spec:
      # The pause below, 25 s for requests, and the last writes of the worker that peers have.
      terminationGracePeriodSeconds: 55
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: serve
          image: orchestrator
          args: [serve, --host=0.0.0.0, --port=8000]
          envFrom:
            - configMapRef: { name: orchestrator-settings }
            - secretRef: { name: orchestrator-worker }
          env: [{ name: TMPDIR, value: /scratch }]
          ports: [{ name: http, containerPort: 8000 }]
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
          lifecycle:
            # Requests keep coming for a moment after a pod has left its service.
            preStop: { sleep: { seconds: 5 } }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: scratch, mountPath: /scratch }]
      volumes:
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: orchestrator-serve
spec:
  selector: { app.kubernetes.io/name: orchestrator-serve }
  ports: [{ name: http, port: 8000, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orchestrator-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: orchestrator-serve }
