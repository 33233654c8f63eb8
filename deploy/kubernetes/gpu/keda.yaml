apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orchestrator-gpu
spec:
  scaleTargetRef: { name: orchestrator-gpu }
  # These may go to 0, since the other workers do the upkeep.
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 10
  # Loading takes minutes, so an idle GPU is kept for a while.
  cooldownPeriod: 900
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 900 }
  triggers:
    - type: postgresql
      authenticationRef: { name: orchestrator-monitor }
      metadata:
        # With nothing running, the backlog counts as one job. That starts the first GPU, and a
        # blocked queue holds no more than that one.
        query: >-
          SELECT coalesce(sum(running + least(due, 1 + 10 * running)), 0)::float8
          FROM orchestrator.queue_depth,
               LATERAL (SELECT CASE WHEN oldest_queued_at IS NULL THEN 0
                                    ELSE queued - backing_off END AS due) backlog
          WHERE route = 'gpu-image'
        # Jobs for each GPU, running or due.
        targetQueryValue: "16"
