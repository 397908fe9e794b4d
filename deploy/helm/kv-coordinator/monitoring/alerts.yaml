# Each alert has an entry under its own name in docs/runbook.md. The scrape job's name must contain "kv-coordinator".
# Replicas report the same ranks, so their gauges are combined with max; their request counters are summed.
groups:
  - name: kv-coordinator-serving
    rules:
      - alert: KvCoordinatorDown
        expr: up{job=~".*kv-coordinator.*"} == 0 or absent(up{job=~".*kv-coordinator.*"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A coordinator cannot be scraped, or none is listed.
          runbook: docs/runbook.md#kvcoordinatordown
      - alert: KvCoordinatorNotReady
        expr: max by (namespace, job) (kv_coordinator_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} can serve requests.
          runbook: docs/runbook.md#kvcoordinatornotready
      - alert: KvCoordinatorModelUnserved
        expr: |
          sum by (namespace, job, model) (
            kv_coordinator_instance_state{state="serving"} or 0 * kv_coordinator_prompt_tokens_total
          ) == 0
          unless max by (namespace, job, model) (kv_coordinator_desired_instances) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Model {{ $labels.model }} has no instance in service.
          runbook: docs/runbook.md#kvcoordinatormodelunserved
      - alert: KvCoordinatorErrors
        expr: |
          sum by (namespace, job, model) (rate(kv_coordinator_requests_total{status=~"5.."}[5m]))
            / sum by (namespace, job, model) (rate(kv_coordinator_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          runbook: docs/runbook.md#kvcoordinatorerrors
      - alert: KvCoordinatorInstanceDown
        expr: max by (namespace, job, model, engine_instance) (kv_coordinator_instance_state{state=~"down|tripped"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine_instance }} is out of service."
          runbook: docs/runbook.md#kvcoordinatorinstancedown
      - alert: KvCoordinatorQueueing
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, model, le) (rate(kv_coordinator_queue_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests for {{ $labels.model }} queue for over {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#kvcoordinatorqueueing
      - alert: KvCoordinatorWorkingSetTooLarge
        expr: max by (namespace, job, model) (kv_coordinator_working_set_ratio) > 1.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The conversations of {{ $labels.model }} need {{ $value | printf "%.1f" }} times its KV cache.
          runbook: docs/runbook.md#kvcoordinatorworkingsettoolarge

  - name: kv-coordinator-affinity
    rules:
      - alert: KvCoordinatorConductorDown
        expr: min by (namespace, job, conductor) (kv_coordinator_conductor_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Conductor {{ $labels.conductor }} does not answer.
          runbook: docs/runbook.md#kvcoordinatorconductordown
      - alert: KvCoordinatorRoutingBlind
        expr: |
          sum by (namespace, job, reason) (rate(kv_coordinator_fallbacks_total[5m]))
            / on (namespace, job) group_left sum by (namespace, job) (rate(kv_coordinator_placements_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are routed without token ids or a conductor: {{ $labels.reason }}."
          runbook: docs/runbook.md#kvcoordinatorroutingblind
      - alert: KvCoordinatorSilentRanks
        expr: |
          sum by (namespace, job, model, engine_instance) (
            max by (namespace, job, model, engine_instance, dp_rank) (kv_coordinator_rank_silent)
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} ranks of {{ $labels.engine_instance }} serve prompts but send no KV events."
          runbook: docs/runbook.md#kvcoordinatorsilentranks
      - alert: KvCoordinatorHitsMissing
        expr: |
          sum by (namespace, job, model) (rate(kv_coordinator_predicted_cached_tokens_total[10m]))
            / sum by (namespace, job, model) (rate(kv_coordinator_prompt_tokens_total[10m]))
          - sum by (namespace, job, model) (rate(kv_coordinator_reported_cached_tokens_total[10m]))
            / sum by (namespace, job, model) (rate(kv_coordinator_reported_prompt_tokens_total[10m])) > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.model }} is {{ $value | humanizePercentage }} below the predicted one.
          runbook: docs/runbook.md#kvcoordinatorhitsmissing
      - alert: KvCoordinatorTokenizerDisagrees
        expr: max by (namespace, job, model, engine_instance) (kv_coordinator_instance_info{token_source!="local"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prompts for {{ $labels.engine_instance }} are not tokenized locally.
          runbook: docs/runbook.md#kvcoordinatortokenizerdisagrees
      - alert: KvCoordinatorEventsLost
        expr: max by (namespace, job, model, engine_instance) (increase(kv_coordinator_event_gaps_total[10m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV events from {{ $labels.engine_instance }} keep getting lost.
          runbook: docs/runbook.md#kvcoordinatoreventslost

  - name: kv-coordinator-operations
    rules:
      - alert: KvCoordinatorProcessRestarts
        expr: increase(kv_coordinator_process_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.process }} of {{ $labels.instance }} keeps restarting.
          runbook: docs/runbook.md#kvcoordinatorprocessrestarts
      - alert: KvCoordinatorReloadRefused
        expr: kv_coordinator_config_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and would not start with it."
          runbook: docs/runbook.md#kvcoordinatorreloadrefused
      - alert: KvCoordinatorReplicasDiffer
        expr: max by (namespace, job) (kv_coordinator_replica_conflicts) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} settings differ between the replicas of {{ $labels.job }}."
          runbook: docs/runbook.md#kvcoordinatorreplicasdiffer
      - alert: KvCoordinatorPodWatchDown
        expr: min by (namespace, job, model) (kv_coordinator_kubernetes_watch_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pods of {{ $labels.model }} are not being followed.
          runbook: docs/runbook.md#kvcoordinatorpodwatchdown
      - alert: KvCoordinatorPodsLeftOut
        expr: max by (namespace, job, model, state) (kv_coordinator_kubernetes_pods{state!~"joined|terminating"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods of {{ $labels.model }} get no traffic: {{ $labels.state }}."
          runbook: docs/runbook.md#kvcoordinatorpodsleftout
