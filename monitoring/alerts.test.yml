# Tests for `promtool test rules`. Each value is one sample per `interval`, and `1x9` expands to ten samples of 1.

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a dead host, its replacement, a leader change and a scale-in fire no alert
    interval: 1m
    input_series:
      - {series: 'up{job="drystone-controllers",instance="controller-1"}', values: 1x9 0x19 1x150}
      - {series: 'up{job="drystone-controllers",instance="controller-2"}', values: 1x180}
      - {series: 'up{job="drystone-agents",instance="dead"}', values: 1x4 0x14 stale}
      - {series: 'drystone_leader{job="drystone-controllers",instance="controller-1"}', values: 1x9 stale _x19 0x150}
      - {series: 'drystone_leader{job="drystone-controllers",instance="controller-2"}', values: 0x10 1x169}
      - {series: 'drystone_halted', values: 0x180}
      - {series: 'drystone_partitions{table="users",health="unavailable"}', values: 0x4 5 0x9 5 0x164}
      - {series: 'drystone_partitions{table="users",health="degraded"}', values: 0x4 16x79 0x95}
      - {series: 'drystone_partitions{table="users",health="moving"}', values: 16x180}
      - {series: 'drystone_problems{severity="critical"}', values: 0x4 1 1 0x173}
      - {series: 'drystone_problems{severity="warning"}', values: 0x4 1x59 0x115}
      - {series: 'drystone_problems{severity="working"}', values: 3x180}
      - {series: 'drystone_unavailable_replies_total', values: 0x10 40 90x168}
      - {series: 'drystone_scale_in_held', values: 0x99 1x4 0x75}
      - {series: 'drystone_backup_age_seconds', values: 0+60x60 900x119}
      - {series: 'drystone_disk_free_bytes', values: 50x59 15x9 50x110}
      - {series: 'drystone_data_bytes', values: 48x59 83x9 48x110}
      - {series: 'drystone_log_bytes', values: 2x180}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: an unavailable partition fires one alert across a leader change, and suppresses alerts only in its own cluster
    interval: 1m
    input_series:
      - {series: 'drystone_partitions{cluster="unavailable",instance="controller-1",table="users",health="unavailable"}', values: 3 3 stale}
      - {series: 'drystone_partitions{cluster="unavailable",instance="controller-2",table="users",health="unavailable"}', values: _ _ 3x10}
      - {series: 'drystone_problems{cluster="unavailable",severity="critical"}', values: 1x12}
      - {series: 'drystone_unavailable_replies_total{cluster="unavailable"}', values: 0+9x12}
      - {series: 'drystone_problems{cluster="critical",severity="critical"}', values: 1x12}
      - {series: 'drystone_unavailable_replies_total{cluster="rejecting"}', values: 0+9x12}
    alert_rule_test:
      - alertname: DrystonePartitionsUnavailable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {cluster: unavailable, table: users, severity: critical}
            exp_annotations:
              summary: "Table users has unavailable partitions: 3"
              runbook: docs/runbook.md#a-partition-waits
    promql_expr_test:
      - expr: &firing count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="DrystonePartitionsUnavailable",cluster="unavailable"}', value: 1}
          - {labels: '{alertname="DrystoneCriticalProblem",cluster="critical"}', value: 1}
          - {labels: '{alertname="DrystoneRequestsRefused",cluster="rejecting"}', value: 1}

  - name: a cluster whose controllers are leaderless, down or halted fires one alert
    interval: 1m
    input_series:
      - {series: 'up{job="drystone-controllers",cluster="leaderless"}', values: 1x10}
      - {series: 'drystone_leader{job="drystone-controllers",cluster="leaderless"}', values: 0x10}
      - {series: 'up{job="drystone-controllers",cluster="down"}', values: 0x10}
      - {series: 'up{job="drystone-controllers",cluster="halted"}', values: 1x10}
      - {series: 'drystone_leader{job="drystone-controllers",cluster="halted"}', values: 1x10}
      - {series: 'drystone_halted{cluster="halted"}', values: 1x10}
      - {series: 'drystone_problems{cluster="halted",severity="critical"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="DrystoneNoLeader",cluster="leaderless"}', value: 1}
          - {labels: '{alertname="DrystoneNoLeader",cluster="down"}', value: 1}
          - {labels: '{alertname="DrystoneHalted",cluster="halted"}', value: 1}

  - name: low disk space fires a warning before a critical alert
    interval: 1m
    input_series:
      - {series: 'drystone_disk_free_bytes{host="i-01"}', values: 15x39 4x10}
      - {series: 'drystone_data_bytes{host="i-01"}', values: 83x39 94x10}
      - {series: 'drystone_log_bytes{host="i-01"}', values: 2x50}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="DrystoneDiskFilling"}', value: 1}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="DrystoneDiskFilling"}', value: 1}
          - {labels: '{alertname="DrystoneDiskAlmostFull"}', value: 1}

  - name: persistent problems fire warnings even if one scrape finds no leader
    interval: 30s
    input_series:
      - {series: 'drystone_partitions{table="users",health="degraded"}', values: 4x233 stale 4x10}
      - {series: 'drystone_problems{severity="warning"}', values: 1x233 stale 1x10}
      - {series: 'drystone_scale_in_held', values: 1x233 stale 1x10}
      - {series: 'drystone_backup_age_seconds', values: 9000x233 stale 9000x10}
      - {series: 'up{job="drystone-agents"}', values: 0x244}
      - {series: 'up{job="another"}', values: 0x244}
    promql_expr_test:
      - expr: *firing
        eval_time: 2h1m
        exp_samples:
          - {labels: '{alertname="DrystonePartitionsDegraded"}', value: 1}
          - {labels: '{alertname="DrystoneLastingWarning"}', value: 1}
          - {labels: '{alertname="DrystoneScaleInHeld"}', value: 1}
          - {labels: '{alertname="DrystoneBackupsOld"}', value: 1}
          - {labels: '{alertname="DrystoneTargetDown"}', value: 1}
