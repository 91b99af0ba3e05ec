# A failover, a deploy or a resize must not fire any of these alerts. scripts/test-monitoring runs their tests.
# Only the leader exports cluster-level metrics, so `max by (cluster)` preserves an alert's identity when the leader changes.

groups:
  - name: drystone-critical
    rules:
      - alert: DrystonePartitionsUnavailable
        expr: max by (cluster, table) (drystone_partitions{health="unavailable"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Table {{ $labels.table }} has unavailable partitions: {{ $value }}"
          runbook: docs/runbook.md#a-partition-waits

      # A controller that cannot be scraped is treated as a non-leader.
      - alert: DrystoneNoLeader
        expr: max by (cluster) (drystone_leader or 0 * up{job="drystone-controllers"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No controller reports that it is the leader, so failover is unavailable
          runbook: docs/runbook.md#no-controller-is-leading

      - alert: DrystoneHalted
        expr: max by (cluster) (drystone_halted) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The controller has halted, so failover is unavailable
          runbook: docs/runbook.md#the-controller-has-halted

      # Fires for the critical problems in `drystone status` that the rules above do not cover.
      - alert: DrystoneCriticalProblem
        expr: |
          max by (cluster) (drystone_problems{severity="critical"}) > 0
            unless on (cluster) (drystone_partitions{health="unavailable"} > 0 or drystone_halted == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: drystone status shows a critical problem
          runbook: docs/runbook.md#start-here

      # Uses the agents' metrics, so it fires even if no controller is running.
      - alert: DrystoneRequestsRefused
        expr: |
          sum by (cluster) (rate(drystone_unavailable_replies_total[1m])) > 0
            unless on (cluster) drystone_partitions{health="unavailable"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Agents have been rejecting requests as unavailable for five minutes
          runbook: docs/runbook.md#clients-get-errors

      - alert: DrystoneDiskAlmostFull
        expr: drystone_disk_free_bytes / (drystone_disk_free_bytes + drystone_data_bytes + drystone_log_bytes) < 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} has under 5% of its disk free"
          runbook: docs/runbook.md#a-disk-is-filling

  # `max_over_time` prevents a brief period without a leader from resetting a long `for` duration.
  - name: drystone-warning
    rules:
      - alert: DrystoneDiskFilling
        expr: drystone_disk_free_bytes / (drystone_disk_free_bytes + drystone_data_bytes + drystone_log_bytes) < 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has under 20% of its disk free"
          runbook: docs/runbook.md#a-disk-is-filling

      # `for` exceeds the time to replace a host: a terabyte restores in just over an hour at the default rate.
      - alert: DrystonePartitionsDegraded
        expr: max by (cluster, table) (max_over_time(drystone_partitions{health="degraded"}[1m])) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} has been under-replicated for two hours"
          runbook: docs/runbook.md#replicas-stay-missing

      - alert: DrystoneBackupsOld
        expr: max by (cluster) (max_over_time(drystone_backup_age_seconds[1m])) > 2 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Writes from over two hours ago may not be backed up
          runbook: docs/runbook.md#backups-are-failing

      - alert: DrystoneScaleInHeld
        expr: max by (cluster) (max_over_time(drystone_scale_in_held[1m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Auto Scaling group cannot safely scale in to its desired capacity
          runbook: docs/runbook.md#a-scale-in-is-held

      # Fires, for example, if maintenance mode was left enabled.
      - alert: DrystoneLastingWarning
        expr: max by (cluster) (max_over_time(drystone_problems{severity="warning"}[1m])) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: drystone status has shown a warning for two hours
          runbook: docs/runbook.md#start-here

      # `for` exceeds both the time that a dead agent stays in the target list and the time to replace a control host.
      - alert: DrystoneTargetDown
        expr: up{job=~"drystone-(agents|controllers)"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          runbook: docs/runbook.md#a-host-cannot-be-scraped
