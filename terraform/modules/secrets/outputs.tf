output "arns" {
  description = "The secrets' ARNs by name, available once every secret has a value."
  value       = { for name, secret in aws_secretsmanager_secret.this : name => secret.arn }
  depends_on  = [aws_secretsmanager_secret_version.first]
}
