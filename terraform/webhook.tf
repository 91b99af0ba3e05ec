# An optional second delivery path for events: EventBridge calls the load balancer privately, through VPC Lattice.

locals {
  has_webhook   = var.webhook != null
  webhook_count = local.has_webhook ? 1 : 0
}

# An EventBridge connection has no write-only argument, so this key is stored in the state. The key authorises only
# sending events, which the controller treats as hints.
data "aws_secretsmanager_random_password" "webhook" {
  count               = local.webhook_count
  password_length     = 64
  exclude_punctuation = true
}

resource "aws_secretsmanager_secret" "webhook" {
  count       = local.webhook_count
  name_prefix = "${local.unique_name}/webhook-key-"
  tags        = local.tags
}

resource "aws_secretsmanager_secret_version" "webhook" {
  count         = local.webhook_count
  secret_id     = aws_secretsmanager_secret.webhook[0].id
  secret_string = data.aws_secretsmanager_random_password.webhook[0].random_password

  lifecycle {
    ignore_changes = [secret_string]
  }
}

resource "aws_vpclattice_resource_gateway" "webhook" {
  count              = local.webhook_count
  name               = local.name
  vpc_id             = var.vpc_id
  subnet_ids         = var.subnet_ids
  security_group_ids = [aws_security_group.this["webhook"].id]
  tags               = local.tags
}

resource "aws_vpclattice_resource_configuration" "webhook" {
  count                       = local.webhook_count
  name                        = local.name
  resource_gateway_identifier = aws_vpclattice_resource_gateway.webhook[0].id
  port_ranges                 = ["443"]
  protocol                    = "TCP"
  tags                        = local.tags

  resource_configuration_definition {
    dns_resource {
      domain_name     = var.webhook.domain
      ip_address_type = "IPV4"
    }
  }
}

resource "aws_cloudwatch_event_connection" "webhook" {
  count              = local.webhook_count
  name               = local.name
  authorization_type = "API_KEY"

  auth_parameters {
    api_key {
      key   = "x-api-key"
      value = aws_secretsmanager_secret_version.webhook[0].secret_string
    }
  }

  invocation_connectivity_parameters {
    resource_parameters {
      resource_configuration_arn = aws_vpclattice_resource_configuration.webhook[0].arn
    }
  }
}

resource "aws_cloudwatch_event_api_destination" "webhook" {
  count               = local.webhook_count
  name                = local.name
  connection_arn      = aws_cloudwatch_event_connection.webhook[0].arn
  invocation_endpoint = "https://${var.webhook.domain}/eventbridge"
  http_method         = "POST"
}

resource "aws_iam_role" "webhook" {
  count = local.webhook_count
  name  = "${local.unique_name}-webhook"
  tags  = local.tags

  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "events.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "webhook" {
  count = local.webhook_count
  name  = "drystone"
  role  = aws_iam_role.webhook[0].id

  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "events:InvokeApiDestination", Resource = aws_cloudwatch_event_api_destination.webhook[0].arn }]
  })
}

resource "aws_cloudwatch_event_target" "webhook" {
  count     = local.webhook_count
  rule      = aws_cloudwatch_event_rule.group.name
  target_id = "webhook"
  arn       = aws_cloudwatch_event_api_destination.webhook[0].arn
  role_arn  = aws_iam_role.webhook[0].arn

  dead_letter_config {
    arn = aws_sqs_queue.dead_letters.arn
  }
}
