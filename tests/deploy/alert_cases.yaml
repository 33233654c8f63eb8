# For `promtool test rules`. Beside each series that must fire is one that must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - name: one server loses the database, then both, then they are gone
    interval: 1m
    input_series:
      - { series: 'orchestrator_database_up{instance="a"}', values: 0x20 stale }
      - { series: 'orchestrator_database_up{instance="b"}', values: 1x9 0x10 stale }
      - { series: orchestrator_workers, values: 2x4 0x4 }
    alert_rule_test:
      - { alertname: OrchestratorDatabaseDown, eval_time: 11m }
      - alertname: OrchestratorDatabaseDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No server can read the database. }
      - { alertname: OrchestratorUnmonitored, eval_time: 24m }
      - alertname: OrchestratorUnmonitored
        eval_time: 27m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No server gives metrics. They are down, or refuse the key, or restarted with no database.
      - { alertname: OrchestratorNoWorkers, eval_time: 6m }
      - alertname: OrchestratorNoWorkers
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No worker is running. }

  - name: a route that is down, one with a backup, and one whose GPUs are off for want of jobs
    interval: 1m
    input_series:
      - { series: 'orchestrator_members{route="down",provider="a",state="up"}', values: 0x20 }
      - { series: 'orchestrator_members{route="down",provider="a",state="down"}', values: 1x20 }
      - { series: 'orchestrator_oldest_queued_age_seconds{route="down"}', values: 1+60x20 }
      - { series: 'orchestrator_members{route="backed",provider="a",state="up"}', values: 0x20 }
      - { series: 'orchestrator_members{route="backed",provider="b",state="busy"}', values: 1x20 }
      - { series: 'orchestrator_oldest_queued_age_seconds{route="backed"}', values: 1+60x20 }
      - { series: 'orchestrator_members{route="idle",provider="gpu",state="up"}', values: 0x20 }
      - { series: 'orchestrator_oldest_queued_age_seconds{route="idle"}', values: 0x20 }
    alert_rule_test:
      - { alertname: OrchestratorRouteDown, eval_time: 9m }
      - alertname: OrchestratorRouteDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, route: down }
            exp_annotations:
              summary: Jobs wait on down, and all of its members are down. See `orchestrator status`.

  - name: old queues that stand still, run long jobs, and run jobs too quick for a scrape to see
    interval: 1m
    input_series:
      - { series: 'orchestrator_oldest_queued_age_seconds{route="still"}', values: 0+60x30 }
      - { series: 'orchestrator_jobs_running{route="still"}', values: 0x30 }
      - { series: 'orchestrator_oldest_queued_age_seconds{route="long"}', values: 0+60x30 }
      - { series: 'orchestrator_jobs_running{route="long"}', values: 4x30 }
      - { series: 'orchestrator_oldest_queued_age_seconds{route="quick"}', values: 0+60x30 }
      - { series: 'orchestrator_jobs_running{route="quick"}', values: 0x30 }
      - { series: 'orchestrator_worker_attempts_total{route="quick"}', values: 0+5x30 }
    alert_rule_test:
      - { alertname: OrchestratorQueueStalled, eval_time: 15m }
      - alertname: OrchestratorQueueStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, route: still }
            exp_annotations:
              summary: Jobs are due on still, but none runs. `orchestrator show` says why.

  - name: a breaker that is open or probing by turns, a pause, and a model that fails to load
    interval: 1m
    input_series:
      - { series: 'orchestrator_breakers{provider="a",model="m",state="open"}', values: 1x4 0 1x9 }
      - { series: 'orchestrator_breakers{provider="a",model="m",state="probing"}', values: 0x4 1 0x9 }
      - { series: 'orchestrator_breakers{provider="b",model="m",state="paused"}', values: 1x15 }
      - { series: 'orchestrator_worker_model_processes{provider="bad",state="error"}', values: 1x3 0 0 1x9 }
      - { series: 'orchestrator_worker_model_processes{provider="once",state="error"}', values: 1 0x14 }
    alert_rule_test:
      - { alertname: OrchestratorBreakerOpen, eval_time: 9m }
      - alertname: OrchestratorBreakerOpen
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, provider: a, model: m }
            exp_annotations: { summary: "a keeps failing for m, or refuses a key." }
      - { alertname: OrchestratorModelFailing, eval_time: 9m }
      - alertname: OrchestratorModelFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, provider: bad }
            exp_annotations:
              summary: The model of bad keeps crashing, or cannot load. See `orchestrator status`.

  - name: many failures, a small share, and a few on a quiet route
    interval: 1m
    input_series:
      - { series: 'orchestrator_worker_jobs_finished_total{route="bad",status="failed"}', values: 0+2x20 }
      - { series: 'orchestrator_worker_jobs_finished_total{route="bad",status="succeeded"}', values: 0+8x20 }
      - { series: 'orchestrator_worker_jobs_finished_total{route="large",status="failed"}', values: 0+2x20 }
      - { series: 'orchestrator_worker_jobs_finished_total{route="large",status="succeeded"}', values: 0+98x20 }
      - { series: 'orchestrator_worker_jobs_finished_total{route="quiet",status="failed"}', values: 0x9 2x10 }
      - { series: 'orchestrator_worker_attempts_total{provider="slow",outcome="unknown"}', values: 0+1x20 }
      - { series: 'orchestrator_worker_attempts_total{provider="other",outcome="failed"}', values: 0+9x20 }
    alert_rule_test:
      - { alertname: OrchestratorJobsFailing, eval_time: 4m }
      - alertname: OrchestratorJobsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, route: bad }
            exp_annotations: { summary: Over a tenth of the jobs on bad fail. }
      - { alertname: OrchestratorAnswersLost, eval_time: 3m }
      - alertname: OrchestratorAnswersLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, provider: slow }
            exp_annotations:
              summary: Answers from slow are being lost, and may be billed. Check its `timeout`.

  - name: two servers report the same spend, which must not be added up
    interval: 1m
    input_series:
      - { series: 'orchestrator_provider_spent_today_usd{instance="a",provider="p"}', values: 0+10x10 }
      - { series: 'orchestrator_provider_spent_today_usd{instance="b",provider="p"}', values: 0+10x10 }
      - { series: 'orchestrator_provider_daily_budget_usd{instance="a",provider="p"}', values: 100x10 }
      - { series: 'orchestrator_provider_spent_today_usd{provider="unlimited"}', values: 900x10 }
    alert_rule_test:
      - { alertname: OrchestratorBudgetNearlySpent, eval_time: 8m }
      - alertname: OrchestratorBudgetNearlySpent
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, provider: p }
            exp_annotations: { summary: p has spent over 90% of today's budget. }

  - name: a webhook that stays down
    interval: 1m
    input_series:
      - { series: 'orchestrator_webhook_down{webhook="app"}', values: 1x20 }
      - { series: 'orchestrator_webhook_deliveries_given_up{webhook="app"}', values: 0x17 3x2 }
    alert_rule_test:
      - { alertname: OrchestratorWebhookDown, eval_time: 14m }
      - alertname: OrchestratorWebhookDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, webhook: app }
            exp_annotations:
              summary: The webhook app takes no deliveries. See `orchestrator webhooks`.
      - { alertname: OrchestratorDeliveriesGivenUp, eval_time: 16m }
      - alertname: OrchestratorDeliveriesGivenUp
        eval_time: 19m
        exp_alerts:
          - exp_labels: { severity: warning, webhook: app }
            exp_annotations:
              summary: Deliveries to app were given up. `orchestrator webhooks --retry` sends them.
