# Every control host publishes the signals of `drystone status` once a minute.

locals {
  alarms = {
    partition-unavailable = {
      description        = "A partition is unavailable, or no controller is responding. Run `drystone status`."
      metric_name        = "UnavailablePartitions"
      threshold          = 0
      evaluation_minutes = 3
      # Missing data means that no controller is the leader, so failover is unavailable.
      treat_missing_data = "breaching"
    }
    backup-too-old = {
      description        = "A partition has needed a backup for more than two hours."
      metric_name        = "BackupAgeSeconds"
      threshold          = 2 * 3600
      evaluation_minutes = 5
      treat_missing_data = "ignore"
    }
    scale-in-held = {
      description        = "A scale-in is blocked, so the group exceeds its desired capacity. Run `drystone status` for the reason."
      metric_name        = "ScaleInHeld"
      threshold          = 0
      evaluation_minutes = 15
      treat_missing_data = "ignore"
    }
  }
}

resource "aws_cloudwatch_metric_alarm" "this" {
  for_each            = local.alarms
  alarm_name          = "${local.name}-${each.key}"
  alarm_description   = each.value.description
  namespace           = "Drystone"
  metric_name         = each.value.metric_name
  dimensions          = { Cluster = var.name }
  statistic           = "Maximum"
  period              = 60
  evaluation_periods  = each.value.evaluation_minutes
  comparison_operator = "GreaterThanThreshold"
  threshold           = each.value.threshold
  treat_missing_data  = each.value.treat_missing_data
  alarm_actions       = var.alarm_actions
  ok_actions          = var.alarm_actions
  tags                = local.tags
}
