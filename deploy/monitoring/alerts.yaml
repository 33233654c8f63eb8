# For one installation. Every server reports the same state of the system, hence `max`.
groups:
  - name: orchestrator
    rules:
      - alert: OrchestratorUnmonitored
        expr: absent(orchestrator_database_up)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No server gives metrics. They are down, or refuse the key, or restarted with no database.

      - alert: OrchestratorDatabaseDown
        expr: max(orchestrator_database_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No server can read the database.

      - alert: OrchestratorNoWorkers
        expr: max(orchestrator_workers) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is running.

      # Long enough for a GPU worker to start from nothing.
      - alert: OrchestratorRouteDown
        expr: >-
          max by (route) (orchestrator_members{state!="down"}) == 0
          and max by (route) (orchestrator_oldest_queued_age_seconds) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Jobs wait on {{ $labels.route }}, and all of its members are down. See `orchestrator status`.

      # A long queue that moves is no fault, so its age alone does not count.
      - alert: OrchestratorQueueStalled
        expr: >-
          max by (route) (orchestrator_oldest_queued_age_seconds) > 900
          and max by (route) (max_over_time(orchestrator_jobs_running[15m])) == 0
          unless sum by (route) (rate(orchestrator_worker_attempts_total[15m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Jobs are due on {{ $labels.route }}, but none runs. `orchestrator show` says why.

      - alert: OrchestratorBreakerOpen
        expr: max by (provider, model) (orchestrator_breakers{state=~"open|probing"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.provider }} keeps failing for {{ $labels.model }}, or refuses a key."

      - alert: OrchestratorJobsFailing
        expr: >-
          sum by (route) (increase(orchestrator_worker_jobs_finished_total{status="failed"}[15m])) >= 5
          and sum by (route) (rate(orchestrator_worker_jobs_finished_total{status="failed"}[15m]))
            / sum by (route) (rate(orchestrator_worker_jobs_finished_total[15m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of the jobs on {{ $labels.route }} fail.

      - alert: OrchestratorAnswersLost
        expr: sum by (provider) (increase(orchestrator_worker_attempts_total{outcome="unknown"}[15m])) >= 5
        labels: { severity: warning }
        annotations:
          summary: Answers from {{ $labels.provider }} are being lost, and may be billed. Check its `timeout`.

      - alert: OrchestratorBudgetNearlySpent
        expr: >-
          max by (provider) (orchestrator_provider_spent_today_usd)
            > 0.9 * max by (provider) (orchestrator_provider_daily_budget_usd)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.provider }} has spent over 90% of today's budget."

      - alert: OrchestratorModelFailing
        expr: max by (provider) (max_over_time(orchestrator_worker_model_processes{state="error"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The model of {{ $labels.provider }} keeps crashing, or cannot load. See `orchestrator status`.

      - alert: OrchestratorWebhookDown
        expr: max by (webhook) (orchestrator_webhook_down) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The webhook {{ $labels.webhook }} takes no deliveries. See `orchestrator webhooks`.

      - alert: OrchestratorDeliveriesGivenUp
        expr: max by (webhook) (orchestrator_webhook_deliveries_given_up) > 0
        labels: { severity: warning }
        annotations:
          summary: Deliveries to {{ $labels.webhook }} were given up. `orchestrator webhooks --retry` sends them.
