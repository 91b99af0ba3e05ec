output "connect" {
  description = "The command that opens redis-cli, from a machine in the VPC."
  value       = module.drystone.connect
}

output "redis_address" {
  description = "The address for Redis clients."
  value       = module.drystone.redis_address
}
