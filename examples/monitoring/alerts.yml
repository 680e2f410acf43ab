# Prometheus rules. CallsStall and ProviderIsDown fire on the first event: raise their 0 as your
# traffic grows. The ratios also ask for a few events, so that one call in a quiet hour is no alert.
groups:
  - name: voice-agents
    rules:
      - alert: CallsAreFailing
        expr: >
          sum(increase(lk_hardened_calls_failed_total[10m])) > 2
          and sum(rate(lk_hardened_calls_failed_total[10m]))
          / sum(rate(lk_hardened_calls_total[10m])) > 0.05
        annotations:
          summary: Over 5% of calls end in an error, an outage or a crash.

      # A provider's series cannot exist before a job has named it. So the second half takes one
      # that has appeared while its worker was being scraped, which `increase` would not see.
      - alert: ProviderIsDown
        expr: >
          sum by (kind, provider, position) (
            increase(lk_hardened_failovers_total[5m]) > 0
            or lk_hardened_failovers_total and (
              count_over_time(lk_hardened_failovers_total[5m])
              < ignoring (kind, provider, position) group_left
              count_over_time(lk_hardened_calls_total[5m])
            )
          ) > 0
        annotations:
          summary: "The {{ $labels.kind }} provider {{ $labels.provider }} was marked down."

      - alert: CallsStall
        expr: sum by (cause) (increase(lk_hardened_stalls_total[10m])) > 0
        annotations:
          summary: "A caller was kept waiting by: {{ $labels.cause }}. The log has the line."

      - alert: CallersWaitInSilence
        expr: histogram_quantile(0.95, sum by (le) (rate(lk_hardened_dead_air_seconds_bucket[10m]))) > 3
        for: 10m
        annotations:
          summary: Over 5% of replies come after more than 3 s of silence.

      - alert: ToolCancelledAfterHangUp
        expr: increase(lk_hardened_work_cancelled_total{kind="tool"}[5m]) > 0
        annotations:
          summary: A tool ran out of time, and its outcome is unknown. Reconcile it.

      - alert: TasksKeepRestarting
        expr: sum by (loop) (increase(lk_hardened_loop_restarts_total[10m])) > 10
        annotations:
          summary: "The {{ $labels.loop }} task keeps failing. The log has its error."

      - alert: RacesAreCostingMoney
        expr: >
          sum(increase(lk_hardened_races_total{result="won"}[30m])) > 10
          and sum(rate(lk_hardened_races_total{result="won"}[30m]))
          / sum(rate(lk_hardened_dead_air_seconds_count[30m])) > 0.05
        annotations:
          summary: A backup is asked too in over 5% of turns. Raise the hedge delay.

      - alert: ClosesAreDegraded
        expr: >
          sum(increase(lk_hardened_close_duration_seconds_count{retry="false",degraded="true"}[30m])) > 2
          and sum(rate(lk_hardened_close_duration_seconds_count{retry="false",degraded="true"}[30m]))
          / sum(rate(lk_hardened_close_duration_seconds_count{retry="false"}[30m])) > 0.01
        annotations:
          summary: Over 1% of closes fail or run out of time. The log names each cause.
