apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: orchestrator-monitor
spec:
  secretTargetRef:
    - { parameter: connection, name: orchestrator-monitor, key: DATABASE_URL }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orchestrator-worker
spec:
  scaleTargetRef: { name: orchestrator-worker }
  # Never 0. Workers also end overdue jobs, take over dead workers' leases, send webhooks and erase.
  minReplicaCount: 1
  # Each holds up to six connections, and a seventh during a probe.
  maxReplicaCount: 8
  triggers:
    - type: postgresql
      authenticationRef: { name: orchestrator-monitor }
      metadata:
        # A job that waits for a breaker, a limit or a budget is due, but no further worker would
        # start it. So a route's backlog counts only up to what the route is running: full workers
        # double at each step, and a blocked queue adds none.
        query: >-
          SELECT coalesce(sum(running + least(due, running)), 0)::float8
          FROM orchestrator.queue_depth,
               LATERAL (SELECT CASE WHEN oldest_queued_at IS NULL THEN 0
                                    ELSE queued - backing_off END AS due) backlog
        # For each worker, which can hold 256.
        targetQueryValue: "200"
