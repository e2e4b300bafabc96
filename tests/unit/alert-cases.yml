# For `promtool test rules`. Each case has routes that must fire and routes that must not.
rule_files: [../../docs/reference/alerts.yml]
tests:
  - name: only a primary wait that keeps growing fires
    interval: 1m
    input_series:
      - { series: 'twopool_wait_seconds_count{route="growing",pool="primary"}', values: 0+1x25 }
      - { series: 'twopool_wait_seconds_sum{route="growing",pool="primary"}', values: 0 1 3 6 10 15 21 28 36 45 55 66 78 91 105 120 136 153 171 190 }
      - { series: 'twopool_wait_seconds_count{route="growing",pool="secondary"}', values: 0+1x25 }
      - { series: 'twopool_wait_seconds_sum{route="growing",pool="secondary"}', values: 0 1 3 6 10 15 21 28 36 45 55 66 78 91 105 120 136 153 171 190 }
      - { series: 'twopool_wait_seconds_count{route="steady",pool="primary"}', values: 0+1x25 }
      - { series: 'twopool_wait_seconds_sum{route="steady",pool="primary"}', values: 0+30x25 }
    alert_rule_test:
      - eval_time: 19m
        alertname: TwopoolPrimaryWaitGrowing
        exp_alerts:
          - exp_labels: { severity: warning, route: growing, pool: primary }
            exp_annotations:
              summary: "Fresh messages of growing wait longer and longer: add slots or workers."

  - name: one parked message fires, for a while
    interval: 1m
    input_series:
      - { series: 'twopool_parked_total{route="a",pool="secondary",reason="exhausted"}', values: 0+0x4 1+0x30 }
      - { series: 'twopool_parked_total{route="b",pool="secondary",reason="exhausted"}', values: 7+0x35 }
    alert_rule_test:
      - eval_time: 6m
        alertname: TwopoolMessagesParked
        exp_alerts:
          - exp_labels: { severity: warning, route: a, reason: exhausted }
            exp_annotations:
              summary: "Messages were parked as exhausted: see `twopool parked list a`."
      - { eval_time: 30m, alertname: TwopoolMessagesParked, exp_alerts: [] }

  - name: a pool fires when its last consumer is detached or gone
    interval: 1m
    input_series:
      - { series: 'twopool_consumers{route="detached",pool="primary"}', values: 1 1 0+0x10 }
      - { series: 'twopool_consumers{route="gone",pool="primary"}', values: 1 1 stale }
      - { series: 'twopool_consumers{route="covered",pool="primary",instance="x"}', values: 1 1 0+0x10 }
      - { series: 'twopool_consumers{route="covered",pool="primary",instance="y"}', values: 1+0x12 }
    alert_rule_test:
      - { eval_time: 3m, alertname: TwopoolNoConsumers, exp_alerts: [] }
      - eval_time: 10m
        alertname: TwopoolNoConsumers
        exp_alerts:
          - exp_labels: { severity: critical, route: detached, pool: primary }
            exp_annotations: { summary: No worker consumes the primary pool of detached. }
          - exp_labels: { severity: critical, route: gone, pool: primary }
            exp_annotations: { summary: No worker consumes the primary pool of gone. }

  - name: repeated work fires when it is both most of the work and worth saving
    interval: 1m
    input_series:
      - { series: 'twopool_handler_seconds_sum{route="wasteful",pool="primary"}', values: 0+60x30 }
      - { series: 'twopool_repeated_seconds_total{route="wasteful",pool="primary"}', values: 0+50x30 }
      - { series: 'twopool_handler_seconds_sum{route="useful",pool="primary"}', values: 0+60x30 }
      - { series: 'twopool_repeated_seconds_total{route="useful",pool="primary"}', values: 0+10x30 }
      - { series: 'twopool_handler_seconds_sum{route="idle",pool="primary"}', values: 0+1x30 }
      - { series: 'twopool_repeated_seconds_total{route="idle",pool="primary"}', values: 0+1x30 }
    alert_rule_test:
      - eval_time: 30m
        alertname: TwopoolRepeatedWork
        exp_alerts:
          - exp_labels: { severity: info, route: wasteful }
            exp_annotations:
              summary: "Most of the work of wasteful is repeated: run `twopool analyze wasteful`."
