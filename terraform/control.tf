# Three control hosts, each in its own Auto Scaling group. A replacement instance reuses its predecessor's IP address and
# volume, so ZooKeeper treats the replacement as a restart of the same server.

resource "aws_network_interface" "control" {
  count           = 3
  subnet_id       = var.subnet_ids[count.index]
  security_groups = [aws_security_group.this["control"].id]
  tags            = merge(local.tags, { Name = local.control_groups[count.index] })
}

resource "aws_ebs_volume" "zookeeper" {
  count             = local.runs_zookeeper ? 3 : 0
  availability_zone = local.zones[count.index]
  type              = "gp3"
  size              = 20
  encrypted         = true
  tags              = merge(local.tags, { Name = local.control_groups[count.index] })

  lifecycle {
    # A caller's depends_on can leave the zone unknown in a plan, which would replace the volume.
    ignore_changes       = [availability_zone]
    replace_triggered_by = [aws_network_interface.control[count.index].id]
  }
}

resource "aws_launch_template" "control" {
  count                  = 3
  name                   = local.control_groups[count.index]
  image_id               = local.ami
  instance_type          = var.control_instance_type
  user_data              = base64encode(local.control_scripts[count.index])
  update_default_version = true
  tags                   = local.tags

  iam_instance_profile {
    arn = aws_iam_instance_profile.host["control"].arn
  }

  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  network_interfaces {
    device_index          = 0
    network_interface_id  = aws_network_interface.control[count.index].id
    delete_on_termination = false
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

  tag_specifications {
    resource_type = "instance"
    tags          = merge(local.tags, { Name = local.control_groups[count.index] })
  }
}

resource "aws_autoscaling_group" "control" {
  count = 3
  name  = local.control_groups[count.index]

  # A group whose launch template specifies a network interface must specify a zone instead of a subnet.
  availability_zones        = [local.zones[count.index]]
  min_size                  = 1
  max_size                  = 1
  wait_for_capacity_timeout = "0"

  # The ELB health check also replaces a host whose install failed, or whose controller stays down.
  target_group_arns         = [for name, group in aws_lb_target_group.this : group.arn if name != "redis"]
  health_check_type         = "ELB"
  health_check_grace_period = 900

  launch_template {
    id      = aws_launch_template.control[count.index].id
    version = aws_launch_template.control[count.index].latest_version
  }

  # The old instance must release the network interface before its replacement launches.
  instance_maintenance_policy {
    min_healthy_percentage = 0
    max_healthy_percentage = 100
  }

  dynamic "tag" {
    for_each = local.tags
    content {
      key                 = tag.key
      value               = tag.value
      propagate_at_launch = false
    }
  }

  # A host needs these resources during boot.
  depends_on = [
    aws_iam_role_policy.host,
    aws_lb_listener.this,
    aws_vpc_endpoint.interface,
    aws_vpc_endpoint.s3,
    aws_vpc_security_group_egress_rule.between,
    aws_vpc_security_group_egress_rule.out,
    aws_vpc_security_group_ingress_rule.between,
  ]
}
