# Uploads the package to S3, selects the AMI, and checks that the AMI and the instance types can run the package.

locals {
  package_sha256   = filesha256(var.package)
  package_platform = regex("-linux-(?P<machine>x86_64|aarch64)-glibc2\\.(?P<glibc_minor>[0-9]+)\\.tar\\.gz$", var.package)
  architecture     = local.package_platform.machine == "aarch64" ? "arm64" : "x86_64"
  ami              = var.ami != null ? var.ami : data.aws_ssm_parameter.ami[0].insecure_value
}

data "aws_ssm_parameter" "ami" {
  count = var.ami == null ? 1 : 0
  name  = "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-${local.architecture}"
}

data "aws_ec2_instance_type" "this" {
  for_each      = { agent = var.instance_type, control = var.control_instance_type }
  instance_type = each.value
}

resource "aws_s3_object" "package" {
  bucket = local.bucket
  key    = "packages/${local.package_sha256}.tar.gz"
  source = var.package

  depends_on = [aws_cloudformation_stack.bucket]

  lifecycle {
    precondition {
      condition     = var.ami != null || tonumber(local.package_platform.glibc_minor) <= 34
      error_message = "The package requires glibc 2.${local.package_platform.glibc_minor}, but Amazon Linux 2023 has 2.34. Run `make dist` on Debian 12."
    }

    precondition {
      condition     = alltrue([for type in data.aws_ec2_instance_type.this : contains(type.supported_architectures, local.architecture)])
      error_message = "The package is built for ${local.architecture}, so instance_type (${var.instance_type}) and control_instance_type (${var.control_instance_type}) must support that architecture."
    }
  }
}
