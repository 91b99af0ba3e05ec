locals {
  security_groups = concat(
    ["agent", "control", "balancer"],
    local.has_endpoints ? ["endpoints"] : [],
    local.has_webhook ? ["webhook"] : [],
  )

  # Every connection between the cluster's components.
  internal_rules = { for rule in concat(
    [
      { from = "agent", to = "agent", port = local.ports.peers },
      { from = "agent", to = "agent", port = local.ports.redis },
      { from = "agent", to = "control", port = local.ports.agents },
      { from = "control", to = "control", port = local.ports.admin },
      { from = "balancer", to = "agent", port = local.ports.entry },
      { from = "balancer", to = "control", port = local.ports.admin },
    ],
    !local.runs_zookeeper ? [] : [
      { from = "agent", to = "control", port = local.ports.zookeeper },
      { from = "control", to = "control", port = local.ports.zookeeper },
      { from = "control", to = "control", port = local.ports.zookeeper_quorum },
      { from = "control", to = "control", port = local.ports.zookeeper_election },
    ],
    !local.has_endpoints ? [] : [
      { from = "agent", to = "endpoints", port = 443 },
      { from = "control", to = "endpoints", port = 443 },
    ],
    !local.has_webhook ? [] : [
      { from = "webhook", to = "balancer", port = 443 },
      { from = "balancer", to = "control", port = local.ports.webhook },
    ],
  ) : "${rule.from} to ${rule.to}:${rule.port}" => rule }

  cidr_ingress_rules = { for rule in concat(
    [for cidr in var.client_cidrs : { cidr = cidr, to = "balancer", port = local.ports.redis }],
    # Cluster-aware clients connect to each agent directly, as do `drystone import` and `export`. Follower reads use the entry port.
    [for cidr in setunion(var.client_cidrs, var.admin_cidrs) : { cidr = cidr, to = "agent", port = local.ports.redis }],
    [for cidr in var.client_cidrs : { cidr = cidr, to = "agent", port = local.ports.entry }],
    # Prometheus discovers the agents through the load balancer, and then scrapes every host directly.
    [for cidr in setunion(var.admin_cidrs, var.metrics_cidrs) : { cidr = cidr, to = "balancer", port = local.ports.admin }],
    [for cidr in var.metrics_cidrs : { cidr = cidr, to = "agent", port = local.ports.http }],
    [for cidr in var.metrics_cidrs : { cidr = cidr, to = "control", port = local.ports.admin }],
  ) : "${rule.cidr} to ${rule.to}:${rule.port}" => rule }

  # The module does not know the addresses of the AWS APIs or of an external ZooKeeper, so egress is restricted only by port.
  egress_ports = distinct(concat(["443"], local.runs_zookeeper ? [] : flatten(regexall(":([0-9]+)", var.zookeeper))))
  egress_rules = { for pair in setproduct(["agent", "control"], local.egress_ports) :
    "${pair[0]} to ${pair[1]}" => { from = pair[0], port = tonumber(pair[1]) }
  }
}

resource "aws_security_group" "this" {
  for_each    = toset(local.security_groups)
  name        = "${local.name}-${each.key}"
  description = "Drystone ${each.key}"
  vpc_id      = var.vpc_id
  tags        = local.tags
}

resource "aws_vpc_security_group_ingress_rule" "between" {
  for_each                     = local.internal_rules
  security_group_id            = aws_security_group.this[each.value.to].id
  referenced_security_group_id = aws_security_group.this[each.value.from].id
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "between" {
  for_each                     = local.internal_rules
  security_group_id            = aws_security_group.this[each.value.from].id
  referenced_security_group_id = aws_security_group.this[each.value.to].id
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_ingress_rule" "in" {
  for_each          = local.cidr_ingress_rules
  security_group_id = aws_security_group.this[each.value.to].id
  cidr_ipv4         = each.value.cidr
  ip_protocol       = "tcp"
  from_port         = each.value.port
  to_port           = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "out" {
  for_each          = local.egress_rules
  security_group_id = aws_security_group.this[each.value.from].id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "tcp"
  from_port         = each.value.port
  to_port           = each.value.port
}
