# The agents' Auto Scaling group.

locals {
  lifecycle_hooks = {
    drystone-launch = { transition = "autoscaling:EC2_INSTANCE_LAUNCHING", default_result = "ABANDON" }
    drystone-drain  = { transition = "autoscaling:EC2_INSTANCE_TERMINATING", default_result = "CONTINUE" }
  }

  # This tag marks the data volumes that may be deleted once no partition needs them.
  volume_tag = "drystone:data-of"
}

resource "aws_placement_group" "agents" {
  count           = var.placement_group ? 1 : 0
  name            = local.agent_group
  strategy        = "partition"
  partition_count = 7
  tags            = local.tags
}

resource "aws_launch_template" "agent" {
  name                   = local.agent_group
  image_id               = local.ami
  instance_type          = var.instance_type
  user_data              = base64encode(local.agent_script)
  update_default_version = true
  tags                   = local.tags

  iam_instance_profile {
    arn = aws_iam_instance_profile.host["agent"].arn
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  network_interfaces {
    associate_public_ip_address = false
    delete_on_termination       = true
    security_groups             = [aws_security_group.this["agent"].id]
  }

  dynamic "placement" {
    for_each = aws_placement_group.agents
    content {
      group_name = placement.value.name
    }
  }

  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_type           = "gp3"
      volume_size           = 20
      encrypted             = true
      delete_on_termination = true
    }
  }

  dynamic "block_device_mappings" {
    for_each = var.storage.instance_store ? [] : [var.storage]
    iterator = storage
    content {
      device_name = local.data_device
      ebs {
        volume_type = "gp3"
        volume_size = storage.value.gib
        iops        = storage.value.iops
        throughput  = storage.value.mib_per_second
        encrypted   = true
        # The volume may contain the last copy of a partition. The control hosts delete it once that is impossible.
        delete_on_termination = false
      }
    }
  }

  tag_specifications {
    resource_type = "instance"
    tags          = merge(local.tags, { Name = local.agent_group })
  }

  tag_specifications {
    resource_type = "volume"
    tags          = merge(local.tags, { Name = local.agent_group, (local.volume_tag) = local.unique_name })
  }

  lifecycle {
    precondition {
      condition     = !var.storage.instance_store || data.aws_ec2_instance_type.this["agent"].instance_storage_supported
      error_message = "storage.instance_store is true, but instance_type ${var.instance_type} has no instance store."
    }
  }
}

# A tag on the group records the last `size` that was applied. While the tag equals `size`, Terraform does not manage
# the desired capacity, which preserves a value set by the console, `drystone scale` or the controller.
data "aws_autoscaling_groups" "already_sized" {
  filter {
    name   = "tag:drystone:size"
    values = [tostring(var.size)]
  }
}

resource "aws_autoscaling_group" "agents" {
  name                  = local.agent_group
  vpc_zone_identifier   = var.subnet_ids
  target_group_arns     = [aws_lb_target_group.this["redis"].arn]
  desired_capacity      = contains(data.aws_autoscaling_groups.already_sized.names, local.agent_group) ? null : var.size
  min_size              = 3
  max_size              = 1000
  protect_from_scale_in = true

  # The controller decides which agents are unhealthy. ELB health checks would replace hosts regardless of their data.
  health_check_type = "EC2"

  # Do not wait for capacity: a timeout would taint the group, and the next apply would replace it.
  wait_for_capacity_timeout = "0"

  launch_template {
    id      = aws_launch_template.agent.id
    version = aws_launch_template.agent.latest_version
  }

  instance_maintenance_policy {
    min_healthy_percentage = 100
    max_healthy_percentage = 110
  }

  # Without initial hooks, the first instances would launch before the hooks exist.
  dynamic "initial_lifecycle_hook" {
    for_each = local.lifecycle_hooks
    iterator = hook
    content {
      name                 = hook.key
      lifecycle_transition = hook.value.transition
      default_result       = hook.value.default_result
      heartbeat_timeout    = var.hook_timeout_seconds
    }
  }

  dynamic "tag" {
    for_each = merge(local.tags, { "drystone:size" = var.size })
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = false
    }
  }

  timeouts {
    delete = "30m"
  }

  # On destroy, the agents must terminate before the controllers do, and before the data volumes are deleted.
  depends_on = [aws_autoscaling_group.control, terraform_data.delete_volumes]

  lifecycle {
    # A change to initial_lifecycle_hook would replace the group. Maintenance mode manages suspended_processes.
    ignore_changes = [initial_lifecycle_hook, suspended_processes]
  }
}

# These resources adopt the initial hooks, and can be updated without replacing the group.
resource "aws_autoscaling_lifecycle_hook" "this" {
  for_each               = local.lifecycle_hooks
  name                   = each.key
  autoscaling_group_name = aws_autoscaling_group.agents.name
  lifecycle_transition   = each.value.transition
  default_result         = each.value.default_result
  heartbeat_timeout      = var.hook_timeout_seconds
}

check "size" {
  assert {
    condition     = aws_autoscaling_group.agents.desired_capacity == var.size
    error_message = "The group was resized outside Terraform, so its desired capacity differs from size = ${var.size}. Terraform keeps that capacity until `size` changes."
  }
}
