apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator-gpu
  namespace: orchestrator
spec:
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: orchestrator-gpu }
  template:
    metadata:
      labels: { app.kubernetes.io/name: orchestrator-gpu }
    spec:
      # --grace must cover the batch that runs and the one behind it.
      terminationGracePeriodSeconds: 340
      # Gives the pod an init, which reaps what a crashed model leaves behind.
      shareProcessNamespace: true
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: orchestrator-local
          args:
            - worker
            - --local=gpu
            - --route=gpu-image
            - --grace=310
            - --metrics-host=0.0.0.0
            - --metrics-port=9100
          # A model has its worker's environment, so this one gets no provider's key.
          envFrom:
            - configMapRef: { name: orchestrator-settings }
            - secretRef: { name: orchestrator-worker }
            - secretRef: { name: orchestrator-models, optional: true }
          env:
            - { name: TMPDIR, value: /scratch }
            - { name: HOME, value: /cache }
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
            requests: { cpu: "2", memory: 24Gi }
            limits: { memory: 24Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: scratch, emptyDir: {} }
        # The weights. Each new pod downloads them, unless you put a lasting volume here.
        - { name: cache, emptyDir: {} }
