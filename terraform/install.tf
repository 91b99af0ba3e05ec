# One script installs the package and the configuration. A new instance runs the script as its user data. A running
# instance runs it through an SSM document that has the same name as the instance's group.

locals {
  data_device       = "/dev/sdf"
  control_addresses = aws_network_interface.control[*].private_ip
  zookeeper_servers = coalesce(var.zookeeper, join(",", formatlist("%s:${local.ports.zookeeper}", local.control_addresses)))

  # Environment variables for both agents and controllers.
  common_settings = {
    AWS_REGION                       = local.region
    DRYSTONE_LOG_FORMAT              = var.log_format
    DRYSTONE_SECRETS_FILE            = "/etc/drystone/keys"
    DRYSTONE_TLS_NAME                = aws_lb.this.dns_name
    DRYSTONE_ZOOKEEPER               = "${local.zookeeper_servers}/drystone/${local.unique_name}"
    DRYSTONE_ZOOKEEPER_PASSWORD_FILE = "/etc/drystone/zookeeper-password"
  }

  # Environment variables for the scripts in packaging/host.
  host_settings = {
    AWS_DEFAULT_REGION = local.region
    CLUSTER            = var.name
    SECRETS            = join(",", [for name, arn in module.secrets.arns : "${name}=${arn}"])
  }

  agent_files = {
    "host.env" = merge(local.host_settings, {
      SERVICES = "agent"
      TASKS    = "fetch-secrets"
      DISK     = var.storage.instance_store ? "instance-store" : local.data_device
    })
    "agent.env" = merge(local.common_settings, {
      DRYSTONE_BACKUPS      = local.backups_url
      DRYSTONE_ENTRY_LISTEN = "0.0.0.0:${local.ports.entry}"
      DRYSTONE_HTTP_LISTEN  = "0.0.0.0:${local.ports.http}"
      DRYSTONE_LISTEN       = "0.0.0.0:${local.ports.redis}"
      DRYSTONE_PEER_LISTEN  = "0.0.0.0:${local.ports.peers}"
      DRYSTONE_REQUIRE_TLS  = var.require_tls
    })
  }

  control_files = [for index, address in local.control_addresses : merge(
    {
      "host.env" = merge(
        local.host_settings,
        {
          SERVICES   = local.runs_zookeeper ? "zookeeper,controller" : "controller"
          TASKS      = "fetch-secrets,publish-signals,delete-volumes"
          ADDRESS    = address
          VOLUME_TAG = "${local.volume_tag}=${local.unique_name}"
        },
        local.runs_zookeeper ? { DISK = local.data_device, VOLUME = aws_ebs_volume.zookeeper[index].id, ZOOKEEPER_ID = index + 1 } : {},
        local.has_webhook ? { SECRETS = "${local.host_settings.SECRETS},webhook-key=${aws_secretsmanager_secret.webhook[0].arn}" } : {},
      )
      "controller.env" = merge(
        local.common_settings,
        {
          DRYSTONE_ADMIN_LISTEN = "${address}:${local.ports.admin}"
          DRYSTONE_AGENT_LISTEN = "${address}:${local.ports.agents}"
          DRYSTONE_GROUP        = local.agent_group
          DRYSTONE_PARTITIONS   = var.partitions
          DRYSTONE_QUEUE_URL    = aws_sqs_queue.events.url
        },
        local.has_webhook ? {
          DRYSTONE_WEBHOOK_KEY_FILE = "/etc/drystone/webhook-key"
          DRYSTONE_WEBHOOK_LISTEN   = "${address}:${local.ports.webhook}"
        } : {},
      )
    },
    !local.runs_zookeeper ? {} : {
      "zoo.cfg" = merge(
        {
          "admin.enableServer"        = false
          "autopurge.purgeInterval"   = 1
          "autopurge.snapRetainCount" = 10
          clientPort                  = local.ports.zookeeper
          clientPortAddress           = address
          dataDir                     = "/var/lib/drystone/zookeeper"
          initLimit                   = 10
          syncLimit                   = 5
          tickTime                    = 2000
        },
        { for peer_index, peer_address in local.control_addresses :
          "server.${peer_index + 1}" => "${peer_address}:${local.ports.zookeeper_quorum}:${local.ports.zookeeper_election}"
        },
      )
    },
  )]

  staged_package = {
    url    = "s3://${aws_s3_object.package.bucket}/${aws_s3_object.package.key}"
    sha256 = local.package_sha256
    region = local.region
  }

  agent_script    = templatefile("${path.module}/templates/install.sh.tftpl", merge(local.staged_package, { files = local.agent_files }))
  control_scripts = [for files in local.control_files : templatefile("${path.module}/templates/install.sh.tftpl", merge(local.staged_package, { files = files }))]
}

resource "aws_ssm_document" "install" {
  count         = 4
  name          = concat([local.agent_group], local.control_groups)[count.index]
  document_type = "Command"
  tags          = local.tags

  content = jsonencode({
    schemaVersion = "2.2"
    description   = "Installs the staged Drystone package and its configuration, and restarts it."
    mainSteps = [{
      name   = "install"
      action = "aws:runShellScript"
      inputs = { runCommand = split("\n", concat([local.agent_script], local.control_scripts)[count.index]) }
    }]
  })
}

resource "aws_ssm_document" "task" {
  name          = "${local.name}-task"
  document_type = "Command"
  tags          = local.tags

  content = jsonencode({
    schemaVersion = "2.2"
    description   = "Runs one of the Drystone package's scripts."
    parameters    = { task = { type = "String", allowedValues = ["check-host", "fetch-secrets"] } }
    mainSteps = [{
      name   = "run"
      action = "aws:runShellScript"
      inputs = { runCommand = ["/opt/drystone/current/libexec/{{ task }}"] }
    }]
  })
}

# `drystone-aws` reads this parameter to look up a cluster's resources by the cluster's name.
resource "aws_ssm_parameter" "cluster" {
  name = "/drystone/${var.name}"
  type = "String"
  tags = local.tags

  insecure_value = jsonencode({
    admin_url      = local.admin_url
    agent_group    = aws_autoscaling_group.agents.name
    backups_url    = local.backups_url
    control_groups = aws_autoscaling_group.control[*].name
    keys_secret    = module.secrets.arns.keys
    redis_host     = aws_lb.this.dns_name
    redis_port     = local.ports.redis
    target_group   = aws_lb_target_group.this["redis"].arn
    task_document  = aws_ssm_document.task.name
  })
}
