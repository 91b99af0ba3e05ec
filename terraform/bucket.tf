# Terraform cannot exclude one resource from a destroy: it would delete the bucket's settings, then fail to delete the
# bucket. CloudFormation can retain a resource, so the bucket is in a stack, whose deletion leaves the bucket unchanged.

locals {
  bucket         = local.unique_name
  bucket_arn     = "${local.arn_prefix}:s3:::${local.bucket}"
  backups_prefix = "backups"
  backups_url    = "s3://${local.bucket}/${local.backups_prefix}"

  # `drystone decommission` writes this marker object.
  decommissioned_key = "${local.backups_prefix}/decommissioned"
}

resource "aws_cloudformation_stack" "bucket" {
  name = local.unique_name
  tags = local.tags

  template_body = jsonencode({
    Resources = {
      Bucket = {
        Type                = "AWS::S3::Bucket"
        DeletionPolicy      = "Retain"
        UpdateReplacePolicy = "Retain"
        Properties = {
          BucketName        = local.bucket
          OwnershipControls = { Rules = [{ ObjectOwnership = "BucketOwnerEnforced" }] }
          BucketEncryption = {
            ServerSideEncryptionConfiguration = [{ ServerSideEncryptionByDefault = { SSEAlgorithm = "AES256" } }]
          }
          PublicAccessBlockConfiguration = {
            BlockPublicAcls       = true
            BlockPublicPolicy     = true
            IgnorePublicAcls      = true
            RestrictPublicBuckets = true
          }
          # No rule may expire objects by age: the newest backup reuses old files.
          LifecycleConfiguration = {
            Rules = [{ Id = "unfinished-uploads", Status = "Enabled", AbortIncompleteMultipartUpload = { DaysAfterInitiation = 1 } }]
          }
        }
      }
      Policy = {
        Type           = "AWS::S3::BucketPolicy"
        DeletionPolicy = "Retain"
        Properties = {
          Bucket = { Ref = "Bucket" }
          PolicyDocument = {
            Version = "2012-10-17"
            Statement = [{
              Sid       = "OnlyOverTls"
              Effect    = "Deny"
              Principal = "*"
              Action    = "s3:*"
              Resource  = [local.bucket_arn, "${local.bucket_arn}/*"]
              Condition = { Bool = { "aws:SecureTransport" = "false" } }
            }]
          }
        }
      }
    }
  })
}
