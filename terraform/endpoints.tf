# With these VPC endpoints, hosts need no route to the internet. Amazon Linux packages are served through the S3 endpoint.

locals {
  has_endpoints = var.vpc_endpoints != null
}

resource "aws_vpc_endpoint" "s3" {
  count           = local.has_endpoints ? 1 : 0
  vpc_id          = var.vpc_id
  service_name    = "com.amazonaws.${local.region}.s3"
  route_table_ids = var.vpc_endpoints.route_table_ids
  tags            = local.tags
}

resource "aws_vpc_endpoint" "interface" {
  for_each            = toset(local.has_endpoints ? ["autoscaling", "ec2", "monitoring", "secretsmanager", "sqs", "ssm", "ssmmessages"] : [])
  vpc_id              = var.vpc_id
  service_name        = "com.amazonaws.${local.region}.${each.key}"
  vpc_endpoint_type   = "Interface"
  subnet_ids          = var.subnet_ids
  security_group_ids  = [aws_security_group.this["endpoints"].id]
  private_dns_enabled = true
  tags                = local.tags
}

data "aws_vpc" "this" {
  count = local.has_endpoints ? 1 : 0
  id    = var.vpc_id
}

# Private DNS routes the API calls of the whole VPC to these endpoints, so they must accept its other workloads too.
resource "aws_vpc_security_group_ingress_rule" "endpoints" {
  count             = local.has_endpoints ? 1 : 0
  security_group_id = aws_security_group.this["endpoints"].id
  cidr_ipv4         = data.aws_vpc.this[0].cidr_block
  ip_protocol       = "tcp"
  from_port         = 443
  to_port           = 443
}
