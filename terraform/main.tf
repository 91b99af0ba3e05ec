# Data sources, secrets and locals that the other files share.

data "aws_caller_identity" "this" {}
data "aws_partition" "this" {}
data "aws_region" "this" {}

# These are separate blocks because a test cannot override the instances of a `count` block with different zones.
data "aws_subnet" "first" { id = var.subnet_ids[0] }
data "aws_subnet" "second" { id = var.subnet_ids[1] }
data "aws_subnet" "third" { id = var.subnet_ids[2] }

# The random id distinguishes this cluster from an earlier cluster with the same name, whose bucket and volumes may still exist.
resource "terraform_data" "identity" {
  triggers_replace = var.name

  lifecycle {
    precondition {
      condition     = length(distinct(local.zones)) == 3 && alltrue([for subnet in local.subnets : subnet.vpc_id == var.vpc_id])
      error_message = "subnet_ids must be in three different zones of vpc_id."
    }
  }
}

module "secrets" {
  source = "./modules/secrets"
  prefix = local.unique_name
  tags   = local.tags

  # Each name is also the secret's file name in /etc/drystone on the hosts.
  names = ["keys", "zookeeper-password"]
}

locals {
  name        = "drystone-${var.name}"
  unique_name = "${local.name}-${substr(sha256(terraform_data.identity.id), 0, 12)}"
  tags        = merge(var.tags, { "drystone:cluster" = var.name })

  account_id = data.aws_caller_identity.this.account_id
  arn_prefix = "arn:${data.aws_partition.this.partition}"
  region     = data.aws_region.this.region
  subnets    = [data.aws_subnet.first, data.aws_subnet.second, data.aws_subnet.third]
  zones      = local.subnets[*].availability_zone

  agent_group    = "${local.name}-agents"
  control_groups = [for number in [1, 2, 3] : "${local.name}-control-${number}"]
  runs_zookeeper = var.zookeeper == null

  ports = {
    redis              = 7379
    admin              = 7380
    agents             = 7382
    peers              = 7383
    entry              = 7384
    http               = 7385
    webhook            = 7385 # No conflict with `http`: the webhook listens on control hosts, which run no agent.
    zookeeper          = 2181
    zookeeper_quorum   = 2888
    zookeeper_election = 3888
  }
}
