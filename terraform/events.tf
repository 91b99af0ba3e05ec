# EventBridge sends the agent group's events to an SQS queue. An event makes the controller poll the group sooner.

resource "aws_cloudwatch_event_rule" "group" {
  name = local.name
  tags = local.tags

  event_pattern = jsonencode({
    source = ["aws.autoscaling"]
    detail = { AutoScalingGroupName = [local.agent_group] }
  })
}

resource "aws_sqs_queue" "events" {
  name = "${local.name}-events"
  # Events only trigger an early poll, so old events have no value.
  message_retention_seconds = 3600
  sqs_managed_sse_enabled   = true
  redrive_policy            = jsonencode({ deadLetterTargetArn = aws_sqs_queue.dead_letters.arn, maxReceiveCount = 5 })
  tags                      = local.tags
}

# Receives the events that EventBridge could not deliver, and those that the controllers could not process.
resource "aws_sqs_queue" "dead_letters" {
  name                      = "${local.name}-dead-letters"
  message_retention_seconds = 14 * 24 * 3600
  sqs_managed_sse_enabled   = true
  tags                      = local.tags
}

resource "aws_sqs_queue_policy" "this" {
  for_each  = { events = aws_sqs_queue.events, dead_letters = aws_sqs_queue.dead_letters }
  queue_url = each.value.url

  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Service = "events.amazonaws.com" }
      Action    = "sqs:SendMessage"
      Resource  = each.value.arn
      Condition = { ArnEquals = { "aws:SourceArn" = aws_cloudwatch_event_rule.group.arn } }
    }]
  })
}

resource "aws_cloudwatch_event_target" "queue" {
  rule      = aws_cloudwatch_event_rule.group.name
  target_id = "queue"
  arn       = aws_sqs_queue.events.arn

  dead_letter_config {
    arn = aws_sqs_queue.dead_letters.arn
  }
}
