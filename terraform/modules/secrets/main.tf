# Random secrets. Terraform writes each secret once, and never stores its value in a plan or the state.
# This is a separate module so that tests can override it: OpenTofu 1.11 cannot mock an ephemeral resource.

resource "aws_secretsmanager_secret" "this" {
  for_each = var.names
  name     = "${var.prefix}/${each.key}"
  tags     = var.tags
}

ephemeral "aws_secretsmanager_random_password" "this" {
  for_each            = var.names
  password_length     = 64
  exclude_punctuation = true
}

resource "aws_secretsmanager_secret_version" "first" {
  for_each                 = var.names
  secret_id                = aws_secretsmanager_secret.this[each.key].id
  secret_string_wo         = ephemeral.aws_secretsmanager_random_password.this[each.key].random_password
  secret_string_wo_version = 1

  # AWS deletes old versions that have no staging label. Without FIRST, Terraform would then recreate this version and
  # overwrite the active keys.
  version_stages = ["AWSCURRENT", "FIRST"]

  lifecycle {
    # A key rotation moves AWSCURRENT to a newer version.
    ignore_changes = [version_stages]
  }
}
