output "connect" {
  description = "The command that opens redis-cli on the table `default`. `drystone-aws` is in the package."
  value       = "AWS_DEFAULT_REGION=${local.region} drystone-aws ${var.name} connect"
}

output "redis_address" {
  description = "The address for Redis clients, with or without cluster support."
  value       = "${aws_lb.this.dns_name}:${local.ports.redis}"
}

output "admin_url" {
  description = "The URL of the admin API and the dashboard."
  value       = local.admin_url
}

output "controller_addresses" {
  description = "The controllers' admin addresses, for Prometheus to scrape. A replacement host keeps the address."
  value       = formatlist("%s:${local.ports.admin}", local.control_addresses)
}

output "backups_url" {
  description = "The S3 URL of the backups, which are retained when the cluster is destroyed."
  value       = local.backups_url
}

output "keys_secret_arn" {
  description = "The ARN of the secret that contains the cluster's keys. Read access to it grants full control of the cluster."
  value       = module.secrets.arns.keys
}

output "agent_group" {
  description = "The name of the agents' Auto Scaling group."
  value       = aws_autoscaling_group.agents.name
}

output "security_group_ids" {
  description = "The security group ids by component, for use in your own rules, such as those of an external ZooKeeper."
  value       = { for component, group in aws_security_group.this : component => group.id }
}
