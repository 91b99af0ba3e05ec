# The hosts' IAM roles. tests/test_iam.py checks that their actions equal the API calls in the Rust source and the scripts.

locals {
  region_and_account   = "${local.region}:${local.account_id}"
  readable_bucket_arns = concat([local.bucket_arn], formatlist("${local.arn_prefix}:s3:::%s", var.readable_buckets))

  # Replaces the AWS managed policy for SSM, which also allows reading every parameter in the account.
  ssm_agent_statement = {
    Sid    = "SsmAgent"
    Effect = "Allow"
    Action = [
      "ssm:UpdateInstanceInformation",
      "ssmmessages:CreateControlChannel",
      "ssmmessages:CreateDataChannel",
      "ssmmessages:OpenControlChannel",
      "ssmmessages:OpenDataChannel",
    ]
    Resource = ["*"]
  }

  agent_statements = [
    local.ssm_agent_statement,
    {
      Sid      = "Secrets"
      Effect   = "Allow"
      Action   = ["secretsmanager:GetSecretValue"]
      Resource = values(module.secrets.arns)
    },
    {
      Sid      = "Read"
      Effect   = "Allow"
      Action   = ["s3:GetObject", "s3:ListBucket"]
      Resource = concat(local.readable_bucket_arns, formatlist("%s/*", local.readable_bucket_arns))
    },
    {
      Sid      = "BackUp"
      Effect   = "Allow"
      Action   = ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:PutObject"]
      Resource = ["${local.bucket_arn}/${local.backups_prefix}/*"]
    },
    {
      Sid      = "NeverDecommission"
      Effect   = "Deny"
      Action   = ["s3:PutObject"]
      Resource = ["${local.bucket_arn}/${local.decommissioned_key}"]
    },
  ]

  control_statements = [
    local.ssm_agent_statement,
    {
      Sid      = "Secrets"
      Effect   = "Allow"
      Action   = ["secretsmanager:GetSecretValue"]
      Resource = concat(values(module.secrets.arns), aws_secretsmanager_secret.webhook[*].arn)
    },
    {
      Sid      = "Package"
      Effect   = "Allow"
      Action   = ["s3:GetObject"]
      Resource = ["${local.bucket_arn}/packages/*"]
    },
    {
      # These actions do not support resource-level permissions.
      Sid    = "Describe"
      Effect = "Allow"
      Action = [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeInstanceRefreshes",
        "autoscaling:DescribeWarmPool",
        "ec2:DescribeInstanceStatus",
        "ec2:DescribeInstances",
        "ec2:DescribeVolumes",
      ]
      Resource = ["*"]
    },
    {
      Sid    = "Group"
      Effect = "Allow"
      Action = [
        "autoscaling:CompleteLifecycleAction",
        "autoscaling:RecordLifecycleActionHeartbeat",
        "autoscaling:ResumeProcesses",
        "autoscaling:SetDesiredCapacity",
        "autoscaling:SetInstanceHealth",
        "autoscaling:SetInstanceProtection",
        "autoscaling:SuspendProcesses",
        "autoscaling:TerminateInstanceInAutoScalingGroup",
      ]
      Resource = ["${local.arn_prefix}:autoscaling:${local.region_and_account}:autoScalingGroup:*:autoScalingGroupName/${local.agent_group}"]
    },
    {
      Sid      = "Events"
      Effect   = "Allow"
      Action   = ["sqs:DeleteMessage", "sqs:ReceiveMessage"]
      Resource = [aws_sqs_queue.events.arn]
    },
    {
      Sid       = "Signals"
      Effect    = "Allow"
      Action    = ["cloudwatch:PutMetricData"]
      Resource  = ["*"]
      Condition = { StringEquals = { "cloudwatch:namespace" = "Drystone" } }
    },
    {
      Sid       = "SpareVolumes"
      Effect    = "Allow"
      Action    = ["ec2:DeleteVolume"]
      Resource  = ["${local.arn_prefix}:ec2:${local.region_and_account}:volume/*"]
      Condition = { StringEquals = { "aws:ResourceTag/${local.volume_tag}" = local.unique_name } }
    },
    {
      Sid       = "ZooKeeperVolume"
      Effect    = "Allow"
      Action    = ["ec2:AttachVolume"]
      Resource  = formatlist("${local.arn_prefix}:ec2:${local.region_and_account}:%s/*", ["instance", "volume"])
      Condition = { StringEquals = { "aws:ResourceTag/Name" = local.control_groups } }
    },
  ]
}

resource "aws_iam_role" "host" {
  for_each = toset(["agent", "control"])
  name     = "${local.unique_name}-${each.key}"
  tags     = local.tags

  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "host" {
  for_each = aws_iam_role.host
  name     = "drystone"
  role     = each.value.id

  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = { agent = local.agent_statements, control = local.control_statements }[each.key]
  })
}

resource "aws_iam_instance_profile" "host" {
  for_each = aws_iam_role.host
  name     = each.value.name
  role     = each.value.name
  tags     = local.tags
}
