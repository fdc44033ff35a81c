# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a take-over, a brief outage and a short stockout wake nobody
    interval: 1m
    input_series:
      - { series: 'ebbtide_active{job="ebbtide",instance="a"}', values: 1x9 0x30 }
      - { series: 'ebbtide_active{job="ebbtide",instance="b"}', values: 0x12 1x27 }
      - { series: ebbtide_paused, values: 1x30 0x9 }
      - { series: 'ebbtide_readable{source="cloud"}', values: 1x9 0x3 1x26 }
      - { series: 'ebbtide_pool_closed{pool="p"}', values: 0x9 1x9 0x20 }
      - { series: 'ebbtide_policy_current{job="ebbtide",instance="a"}', values: 1x9 0x30 }
      - { series: 'ebbtide_node_events_total{instance="a",pool="p",kind="delete_failed"}', values: 0x9 1x30 }
      - { series: 'ebbtide_nodes{instance="a",pool="p",state="deleting"}', values: 0x9 1x2 0x27 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: [] }

  - name: lasting trouble fires each alert
    interval: 1m
    input_series:
      - { series: 'ebbtide_active{job="ebbtide",instance="a"}', values: 1x70 0x20 }
      - { series: 'ebbtide_active{job="ebbtide",instance="b"}', values: 1x70 0x20 }
      - { series: 'up{job="ebbtide",instance="c"}', values: 0x90 }
      - { series: 'ebbtide_readable{source="cloud"}', values: 0x90 }
      - { series: 'ebbtide_health_alarm{pool="p"}', values: 1x90 }
      - { series: 'ebbtide_rollout_halted{pool="p"}', values: 1x90 }
      - { series: ebbtide_paused, values: 1x90 }
      - { series: 'ebbtide_budget_used_ratio{pool="*"}', values: 0.5+0.005x90 }
      - { series: 'ebbtide_breaker_open{pool="p"}', values: 1x90 }
      - { series: 'ebbtide_pool_closed{pool="p"}', values: 1x90 }
      - { series: 'ebbtide_capacity_wait_seconds{pool="p"}', values: 7200+60x90 }
      - { series: 'ebbtide_policy_current{job="ebbtide",instance="a"}', values: 0x90 }
      - { series: 'ebbtide_node_events_total{instance="a",pool="p",kind="failed"}', values: 0+1x90 }
      - { series: 'ebbtide_node_events_total{instance="a",pool="p",kind="delete_failed"}', values: 0+1x90 }
      - { series: 'ebbtide_nodes{instance="a",pool="p",state="deleting"}', values: 1x90 }
    promql_expr_test:
      - expr: count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[90m]))
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="EbbtideNotActive"}', value: 1 }
          - { labels: '{alertname="EbbtideTwoActive"}', value: 1 }
          - { labels: '{alertname="EbbtideDown"}', value: 1 }
          - { labels: '{alertname="EbbtideCannotRead"}', value: 1 }
          - { labels: '{alertname="EbbtideBreakerOpen"}', value: 1 }
          - { labels: '{alertname="EbbtidePoolClosed"}', value: 1 }
          - { labels: '{alertname="EbbtideLongWait"}', value: 1 }
          - { labels: '{alertname="EbbtideNodesFailing"}', value: 1 }
          - { labels: '{alertname="EbbtideDeleteFailing"}', value: 1 }
          - { labels: '{alertname="EbbtidePolicyNotApplied"}', value: 1 }
          - { labels: '{alertname="EbbtideHealthAlarm"}', value: 1 }
          - { labels: '{alertname="EbbtideRolloutHalted"}', value: 1 }
          - { labels: '{alertname="EbbtideLeftPaused"}', value: 1 }
          - { labels: '{alertname="EbbtideBudgetNearlySpent"}', value: 1 }
