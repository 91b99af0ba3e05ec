locals {
  admin_url = "https://${aws_lb.this.dns_name}:${local.ports.admin}"

  listeners = merge(
    {
      redis = { port = local.ports.redis, target_port = local.ports.entry, health_check_port = local.ports.entry, unhealthy_threshold = 2 }
      # A control host that fails its health check is replaced, so unhealthy_threshold must allow time for a restart.
      admin = { port = local.ports.admin, target_port = local.ports.admin, health_check_port = local.ports.admin, unhealthy_threshold = 10 }
    },
    # The health check uses the admin port. With the webhook port, enabling the webhook would replace all control hosts at once.
    local.has_webhook ? { hook = { port = 443, target_port = local.ports.webhook, health_check_port = local.ports.admin, unhealthy_threshold = 10 } } : {},
  )
}

resource "aws_lb" "this" {
  name               = local.name
  load_balancer_type = "network"
  internal           = true
  subnets            = var.subnet_ids
  security_groups    = [aws_security_group.this["balancer"].id]
  tags               = local.tags

  # A zone may have only one agent, and a deploy deregisters a whole zone at a time.
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "this" {
  for_each = local.listeners
  name     = "${local.name}-${each.key}"
  vpc_id   = var.vpc_id
  protocol = "TCP"
  port     = each.value.target_port
  tags     = local.tags

  # Redis connections are long-lived and never drain. Terminating them makes clients reconnect to a registered host.
  deregistration_delay   = 30
  connection_termination = true

  # With client IP preservation, cross-zone connections can collide, and a host cannot reach itself through the load balancer.
  preserve_client_ip = false

  health_check {
    protocol            = "TCP"
    port                = each.value.health_check_port
    interval            = 10
    healthy_threshold   = 2
    unhealthy_threshold = each.value.unhealthy_threshold
  }
}

resource "aws_lb_listener" "this" {
  for_each          = local.listeners
  load_balancer_arn = aws_lb.this.arn
  port              = each.value.port
  tags              = local.tags

  # Drystone terminates TLS itself, except on the webhook port.
  protocol        = each.key == "hook" ? "TLS" : "TCP"
  certificate_arn = each.key == "hook" ? var.webhook.certificate_arn : null
  ssl_policy      = each.key == "hook" ? "ELBSecurityPolicy-TLS13-1-2-2021-06" : null

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this[each.key].arn
  }
}
