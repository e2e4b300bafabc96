# Prometheus rules for twopool workers. List this file under `rule_files`, and tune the thresholds.
groups:
  - name: twopool
    rules:
      - record: route_pool:twopool_wait_seconds:mean5m
        expr: |
          sum by (job, route, pool) (rate(twopool_wait_seconds_sum[5m]))
            / sum by (job, route, pool) (rate(twopool_wait_seconds_count[5m]))

      - alert: TwopoolPrimaryWaitGrowing
        expr: |
          route_pool:twopool_wait_seconds:mean5m{pool="primary"}
            - route_pool:twopool_wait_seconds:mean5m offset 5m > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Fresh messages of {{ $labels.route }} wait longer and longer: add slots or workers."

      - alert: TwopoolMessagesParked
        expr: sum by (job, route, reason) (increase(twopool_parked_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Messages were parked as {{ $labels.reason }}: see `twopool parked list {{ $labels.route }}`."

      # Also when every worker is gone, and its series with it.
      - alert: TwopoolNoConsumers
        expr: |
          sum by (job, route, pool) (max_over_time(twopool_consumers[6h]))
            unless sum by (job, route, pool) (twopool_consumers) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No worker consumes the {{ $labels.pool }} pool of {{ $labels.route }}."

      # Over half of the handler's time, and at least a tenth of one slot.
      - alert: TwopoolRepeatedWork
        expr: |
          sum by (job, route) (rate(twopool_repeated_seconds_total{pool="primary"}[10m]))
            / sum by (job, route) (rate(twopool_handler_seconds_sum{pool="primary"}[10m])) > 0.5
          and sum by (job, route) (rate(twopool_repeated_seconds_total{pool="primary"}[10m])) > 0.1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Most of the work of {{ $labels.route }} is repeated: run `twopool analyze {{ $labels.route }}`."
