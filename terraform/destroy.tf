# Destroy-time provisioners. Both run the AWS CLI on the machine that runs Terraform.

locals {
  destroy_environment = {
    AWS_DEFAULT_REGION = local.region
    AWS_REGION         = local.region
    BUCKET             = local.bucket
    CLUSTER            = var.name
    MARKER             = local.decommissioned_key
    VOLUME_TAG         = local.volume_tag
  }
}

# The guard depends on every other resource, so it is destroyed first. If its provisioner fails, nothing is destroyed.
resource "terraform_data" "guard" {
  input = local.destroy_environment

  # Changing any of these values destroys the agents' group or ZooKeeper's volumes.
  triggers_replace = [var.name, var.vpc_id, var.subnet_ids, local.runs_zookeeper]

  provisioner "local-exec" {
    when        = destroy
    interpreter = ["bash"]
    command     = "${path.module}/scripts/require-decommissioned"
    environment = self.input
  }

  depends_on = [
    aws_autoscaling_lifecycle_hook.this,
    aws_cloudwatch_event_target.queue,
    aws_cloudwatch_event_target.webhook,
    aws_cloudwatch_metric_alarm.this,
    aws_iam_role_policy.webhook,
    aws_sqs_queue_policy.this,
    aws_ssm_document.install,
    aws_ssm_parameter.cluster,
    aws_vpc_security_group_ingress_rule.endpoints,
    aws_vpc_security_group_ingress_rule.in,
  ]
}

# Data volumes are retained when agents terminate, and after a destroy no control host remains to delete them.
resource "terraform_data" "delete_volumes" {
  input            = local.destroy_environment
  triggers_replace = var.name

  provisioner "local-exec" {
    when        = destroy
    interpreter = ["bash"]
    command     = "${path.module}/scripts/delete-last-volumes"
    environment = self.input
  }
}
