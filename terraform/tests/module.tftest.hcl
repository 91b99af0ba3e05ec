# Tests the module's logic against a mocked provider.

mock_provider "aws" {
  mock_data "aws_partition" {
    defaults = { partition = "aws" }
  }
  mock_data "aws_region" {
    defaults = { region = "us-east-1" }
  }
  mock_data "aws_vpc" {
    defaults = { cidr_block = "10.0.0.0/16" }
  }
  mock_data "aws_ssm_parameter" {
    defaults = { insecure_value = "ami-0123" }
  }
  mock_data "aws_ec2_instance_type" {
    defaults = { supported_architectures = ["x86_64"], instance_storage_supported = true }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0123", latest_version = 1 }
  }
  mock_resource "aws_iam_instance_profile" {
    defaults = { arn = "arn:aws:iam::111122223333:instance-profile/mock" }
  }
  mock_resource "aws_lb" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:111122223333:loadbalancer/net/mock/1" }
  }
  mock_resource "aws_lb_target_group" {
    defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:111122223333:targetgroup/mock/1" }
  }
  mock_resource "aws_iam_role" {
    defaults = { arn = "arn:aws:iam::111122223333:role/mock" }
  }
  mock_resource "aws_cloudwatch_event_connection" {
    defaults = { arn = "arn:aws:events:us-east-1:111122223333:connection/mock/1" }
  }
  mock_resource "aws_cloudwatch_event_api_destination" {
    defaults = { arn = "arn:aws:events:us-east-1:111122223333:api-destination/mock/1" }
  }
  mock_resource "aws_vpclattice_resource_configuration" {
    defaults = { arn = "arn:aws:vpc-lattice:us-east-1:111122223333:resourceconfiguration/rcfg-1" }
  }
  mock_resource "aws_sqs_queue" {
    defaults = { arn = "arn:aws:sqs:us-east-1:111122223333:mock" }
  }
}

variables {
  name         = "test"
  package      = "tests/fixtures/drystone-0.0.0-linux-x86_64-glibc2.34.tar.gz"
  vpc_id       = "vpc-1"
  subnet_ids   = ["subnet-a", "subnet-b", "subnet-c"]
  client_cidrs = ["10.0.0.0/16"]
  admin_cidrs  = ["10.9.0.0/24"]
}

override_data {
  target = data.aws_subnet.first
  values = { vpc_id = "vpc-1", availability_zone = "us-east-1a" }
}

override_data {
  target = data.aws_subnet.second
  values = { vpc_id = "vpc-1", availability_zone = "us-east-1b" }
}

override_data {
  target = data.aws_subnet.third
  values = { vpc_id = "vpc-1", availability_zone = "us-east-1c" }
}

override_resource {
  target = terraform_data.identity
  values = { id = "known" }
}

override_module {
  target  = module.secrets
  outputs = { arns = { keys = "arn:keys", zookeeper-password = "arn:zookeeper-password" } }
}

run "the_defaults_are_private_encrypted_and_protected" {
  command = plan

  assert {
    condition = alltrue([for template in concat([aws_launch_template.agent], aws_launch_template.control) :
      template.metadata_options[0].http_tokens == "required" && alltrue([for disk in template.block_device_mappings : tobool(disk.ebs[0].encrypted)])
    ]) && alltrue(aws_ebs_volume.zookeeper[*].encrypted)
    error_message = "Every host must require IMDSv2 and have encrypted volumes."
  }

  assert {
    condition = { for disk in aws_launch_template.agent.block_device_mappings : disk.device_name => tobool(disk.ebs[0].delete_on_termination) } == {
      "/dev/xvda" = true, "/dev/sdf" = false
    }
    error_message = "Only the data volume may have delete_on_termination = false."
  }

  assert {
    condition     = aws_autoscaling_group.agents.protect_from_scale_in && aws_autoscaling_group.agents.min_size == 3 && aws_autoscaling_group.agents.desired_capacity == 3
    error_message = "The group must start with three protected instances, and never have fewer."
  }

  assert {
    condition     = alltrue([for policy in aws_autoscaling_group.agents.instance_maintenance_policy : policy.min_healthy_percentage == 100 && policy.max_healthy_percentage > 100])
    error_message = "A replacement must launch before the old instance terminates."
  }

  assert {
    condition     = { for hook in aws_autoscaling_group.agents.initial_lifecycle_hook : hook.name => hook.default_result } == { drystone-launch = "ABANDON", drystone-drain = "CONTINUE" }
    error_message = "The first instances need both hooks, under the names that the controller expects."
  }

  assert {
    condition = aws_lb.this.internal && toset([for rule in aws_vpc_security_group_ingress_rule.in : "${rule.cidr_ipv4} ${rule.from_port}"]) == toset([
      "10.0.0.0/16 7379", "10.0.0.0/16 7384", "10.9.0.0/24 7379", "10.9.0.0/24 7380"
    ])
    error_message = "client_cidrs must reach only the Redis ports, only admin_cidrs the admin API, and no range the agents' metrics port."
  }

  assert {
    condition     = alltrue([for resource in jsondecode(aws_cloudformation_stack.bucket.template_body).Resources : resource.DeletionPolicy == "Retain"])
    error_message = "The bucket and its policy must be retained on destroy."
  }

  assert {
    condition = alltrue(values(jsondecode(aws_cloudformation_stack.bucket.template_body).Resources.Bucket.Properties.PublicAccessBlockConfiguration)) && (
      flatten([for rule in jsondecode(aws_cloudformation_stack.bucket.template_body).Resources.Bucket.Properties.LifecycleConfiguration.Rules : keys(rule)]) ==
      ["AbortIncompleteMultipartUpload", "Id", "Status"]
    )
    error_message = "The bucket must be private, and expire only incomplete multipart uploads."
  }

  assert {
    condition     = length(aws_vpc_endpoint.interface) + length(aws_placement_group.agents) + length(aws_cloudwatch_event_target.webhook) == 0
    error_message = "Optional features must be disabled by default."
  }
}

run "every_option_takes_effect" {
  command = plan

  variables {
    ami              = "ami-0abc"
    log_format       = "json"
    package          = "tests/fixtures/drystone-0.0.0-linux-x86_64-glibc2.39.tar.gz"
    placement_group  = true
    readable_buckets = ["imports"]
    require_tls      = true
    storage          = { instance_store = true }
    vpc_endpoints    = { route_table_ids = ["rtb-1"] }
    webhook          = { domain = "hooks.example.com", certificate_arn = "arn:aws:acm:us-east-1:111122223333:certificate/1" }
    zookeeper        = "zk1.example.com:2281,zk2.example.com:2281"
  }

  assert {
    condition     = aws_launch_template.agent.image_id == "ami-0abc" && aws_launch_template.agent.placement[0].group_name == aws_placement_group.agents[0].name
    error_message = "Agents must launch from var.ami, in the placement group."
  }

  assert {
    condition     = length(aws_launch_template.agent.block_device_mappings) == 1 && local.agent_files["host.env"].DISK == "instance-store"
    error_message = "The instance store must replace the EBS data volume."
  }

  assert {
    condition     = local.agent_files["agent.env"].DRYSTONE_REQUIRE_TLS
    error_message = "Agents must require TLS."
  }

  assert {
    condition     = alltrue([for settings in concat([local.agent_files["agent.env"]], local.control_files[*]["controller.env"]) : settings.DRYSTONE_LOG_FORMAT == "json"])
    error_message = "Agents and controllers must log as JSON."
  }

  assert {
    condition = length(aws_ebs_volume.zookeeper) == 0 && alltrue([for files in local.control_files :
      files["host.env"].SERVICES == "controller" && !can(files["zoo.cfg"]) && startswith(files["controller.env"].DRYSTONE_ZOOKEEPER, "${var.zookeeper}/drystone/")
    ])
    error_message = "Controllers must use var.zookeeper, and control hosts must not run ZooKeeper."
  }

  assert {
    condition     = toset([for rule in aws_vpc_security_group_egress_rule.out : rule.to_port]) == toset([443, 2281])
    error_message = "Egress must be limited to the ports of the AWS APIs and var.zookeeper."
  }

  assert {
    condition     = [for statement in local.agent_statements : statement.Action if contains(statement.Resource, "arn:aws:s3:::imports/*")] == [["s3:GetObject", "s3:ListBucket"]]
    error_message = "Agents must have read-only access to readable_buckets."
  }

  assert {
    condition = aws_lb_listener.this["hook"].protocol == "TLS" && alltrue([for files in local.control_files :
      endswith(files["controller.env"].DRYSTONE_WEBHOOK_LISTEN, ":${aws_lb_target_group.this["hook"].port}") && strcontains(files["host.env"].SECRETS, "webhook-key=")
    ])
    error_message = "The load balancer must terminate TLS for the webhook, and the controllers must have its key."
  }
}

run "metrics_cidrs_reach_the_metrics_ports_but_not_the_redis_ports" {
  command = plan

  variables {
    # The second range is also in admin_cidrs.
    metrics_cidrs = ["10.8.0.0/24", "10.9.0.0/24"]
  }

  assert {
    condition = toset([for rule in local.cidr_ingress_rules : "${rule.to} ${rule.port}" if rule.cidr == "10.8.0.0/24"]) == toset([
      "agent 7385", "balancer 7380", "control 7380"
    ])
    error_message = "metrics_cidrs must reach only the hosts' metrics ports and the service discovery endpoint."
  }

  assert {
    condition     = local.agent_files["agent.env"].DRYSTONE_HTTP_LISTEN == "0.0.0.0:7385"
    error_message = "Agents must serve metrics on the port that the security group allows."
  }
}

run "a_size_that_was_already_applied_is_not_set_again" {
  command = plan

  override_data {
    target = data.aws_autoscaling_groups.already_sized
    values = { names = ["drystone-test-agents"] }
  }

  # Simulates a desired capacity that was set in the console.
  override_resource {
    target = aws_autoscaling_group.agents
    values = { desired_capacity = 9 }
  }

  expect_failures = [check.size]
}

run "invalid_inputs_are_rejected" {
  command = plan

  variables {
    admin_cidrs          = []
    alarm_actions        = ["someone@example.com"]
    ami                  = "latest"
    client_cidrs         = ["0.0.0.0/0"]
    hook_timeout_seconds = 60
    log_format           = "xml"
    metrics_cidrs        = ["0.0.0.0/0"]
    name                 = "Not_A_Name"
    package              = "missing-linux-x86_64-glibc2.34.tar.gz"
    partitions           = 0
    readable_buckets     = ["*"]
    size                 = 2
    storage              = { mib_per_second = 1000 }
    subnet_ids           = ["subnet-a", "subnet-b"]
    vpc_endpoints        = { route_table_ids = [] }
    vpc_id               = "default"
    webhook              = { domain = "https://example.com", certificate_arn = "none" }
    zookeeper            = "zk1:2181/root"
  }

  expect_failures = [
    var.admin_cidrs, var.alarm_actions, var.ami, var.client_cidrs, var.hook_timeout_seconds, var.log_format,
    var.metrics_cidrs, var.name, var.package, var.partitions, var.readable_buckets, var.size, var.storage,
    var.subnet_ids, var.vpc_endpoints, var.vpc_id, var.webhook, var.zookeeper,
  ]
}

run "a_package_that_requires_a_newer_glibc_is_rejected" {
  command = plan

  variables {
    package = "tests/fixtures/drystone-0.0.0-linux-x86_64-glibc2.39.tar.gz"
  }

  expect_failures = [aws_s3_object.package]
}

run "a_package_for_another_architecture_is_rejected" {
  command = plan

  variables {
    package = "tests/fixtures/drystone-0.0.0-linux-aarch64-glibc2.34.tar.gz"
  }

  expect_failures = [aws_s3_object.package]
}

run "subnets_of_another_vpc_are_rejected" {
  command = plan

  variables {
    vpc_id = "vpc-2"
  }

  expect_failures = [terraform_data.identity]
}

run "two_subnets_in_one_zone_are_rejected" {
  command = plan

  override_data {
    target = data.aws_subnet.third
    values = { vpc_id = "vpc-1", availability_zone = "us-east-1a" }
  }

  expect_failures = [terraform_data.identity]
}

run "instance_store_requires_an_instance_type_that_supports_it" {
  command = plan

  variables {
    storage = { instance_store = true }
  }

  override_data {
    target = data.aws_ec2_instance_type.this
    values = { supported_architectures = ["x86_64"], instance_storage_supported = false }
  }

  expect_failures = [aws_launch_template.agent]
}
