terraform {
  # 1.11 is required for ephemeral resources and write-only arguments, which keep the keys out of the state.
  required_version = ">= 1.11"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.46"
    }
  }
}
