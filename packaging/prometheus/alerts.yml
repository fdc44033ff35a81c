# Example alerts for ebbtide. They expect a scrape job named "ebbtide" with every controller of one cluster.
groups:
  - name: ebbtide
    rules:
      - alert: EbbtideNotActive
        expr: absent(ebbtide_active{job="ebbtide"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No ebbtide service is acting, so no node starts or stops. Run `ebbtide status` on each controller.

      - alert: EbbtideTwoActive
        expr: sum by (job) (ebbtide_active) > 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Two services are acting. Check that slurm.conf on each controller names them all.

      - alert: EbbtideDown
        expr: up{job="ebbtide"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The service on {{ $labels.instance }} does not answer. Read `journalctl -u ebbtide` there.

      - alert: EbbtideCannotRead
        expr: ebbtide_readable == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The service cannot read {{ $labels.source }}. `ebbtide status` gives the error.

      - alert: EbbtideBreakerOpen
        expr: ebbtide_breaker_open == 1
        labels: { severity: critical }
        annotations:
          summary: VMs of pool {{ $labels.pool }} do not register. `ebbtide status` shows a serial console.

      - alert: EbbtidePoolClosed
        expr: avg_over_time(ebbtide_pool_closed[30m]) > 0.8
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Pool {{ $labels.pool }} gets no capacity, so its jobs pend. `ebbtide status` says why.

      - alert: EbbtideLongWait
        expr: ebbtide_capacity_wait_seconds > 3 * 3600
        labels: { severity: warning }
        annotations:
          summary: A job has waited over three hours for VMs of pool {{ $labels.pool }}. Run `ebbtide why JOB`.

      - alert: EbbtideNodesFailing
        expr: increase(ebbtide_node_events_total{kind="failed"}[1h]) >= 10
        labels: { severity: warning }
        annotations:
          summary: Many nodes of pool {{ $labels.pool }} have failed. Run `ebbtide events --kind failed`.

      - alert: EbbtideDeleteFailing
        expr: increase(ebbtide_node_events_total{kind="delete_failed"}[30m]) > 0 and on (instance, pool) ebbtide_nodes{state="deleting"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A VM of pool {{ $labels.pool }} cannot be deleted, and is still paid for. Run `ebbtide events --kind delete_failed`.

      - alert: EbbtideHealthAlarm
        expr: ebbtide_health_alarm == 1
        labels: { severity: critical }
        annotations:
          summary: So many nodes of pool {{ $labels.pool }} are unhealthy that none is replaced. Run `ebbtide status`.

      - alert: EbbtideRolloutHalted
        expr: ebbtide_rollout_halted == 1
        labels: { severity: warning }
        annotations:
          summary: The rollout of pool {{ $labels.pool }} has halted. `ebbtide status` says why.

      - alert: EbbtideBudgetNearlySpent
        expr: ebbtide_budget_used_ratio > 0.9
        labels: { severity: warning }
        annotations:
          summary: Nine tenths of the monthly budget of pool {{ $labels.pool }} are spent. Run `ebbtide budget`.

      - alert: EbbtideLeftPaused
        expr: ebbtide_paused == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The service has been paused for an hour, so no VM comes or goes. Run `ebbtide unpause`.

      - alert: EbbtideStateNotStored
        expr: ebbtide_stored == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The service cannot store its state, so a restart may forget holds or the pause. Run `ebbtide status`.

      - alert: EbbtideStrayVms
        expr: ebbtide_stray_vms > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: VMs of this cluster belong to no pool, and are billed until someone deletes them. Run `ebbtide status`.

      - alert: EbbtidePolicyNotApplied
        expr: ebbtide_policy_current == 0 and ebbtide_active == 1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: The policy file is not the one in force, and the next restart will read it. Run `ebbtide reload`.
