variable "name" {
  description = "The cluster's name, unique in its account and region. It cannot be changed."
  type        = string
  nullable    = false

  validation {
    # Target group names include `name`, and are limited to 32 characters.
    condition     = can(regex("^[a-z]([a-z0-9-]{0,14}[a-z0-9])?$", var.name))
    error_message = "name must be 1 to 16 lower-case letters, digits and dashes, starting with a letter and not ending in a dash."
  }
}

variable "package" {
  description = "The path of the archive that `make dist` built."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("-linux-(x86_64|aarch64)-glibc2\\.[0-9]+\\.tar\\.gz$", var.package)) && fileexists(var.package)
    error_message = "package must be the path of an existing archive from `make dist`, with its original file name."
  }
}

variable "vpc_id" {
  description = "The id of an existing VPC, with DNS support and DNS hostnames enabled."
  type        = string
  nullable    = false

  validation {
    condition     = startswith(var.vpc_id, "vpc-")
    error_message = "vpc_id must be a VPC id, starting with vpc-."
  }
}

variable "subnet_ids" {
  description = "Three private subnets in three zones. Neither the subnets nor their order can be changed."
  type        = list(string)
  nullable    = false

  validation {
    condition     = length(var.subnet_ids) == 3
    error_message = "subnet_ids must contain exactly three subnet ids."
  }
}

variable "client_cidrs" {
  description = "The IPv4 ranges that may reach the Redis ports."
  type        = set(string)
  nullable    = false

  validation {
    condition     = alltrue([for cidr in var.client_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "client_cidrs must contain only IPv4 ranges narrower than /0, such as 10.0.0.0/16."
  }
}

variable "admin_cidrs" {
  description = "The IPv4 ranges that may reach the admin API."
  type        = set(string)
  nullable    = false

  validation {
    condition     = length(var.admin_cidrs) > 0 && alltrue([for cidr in var.admin_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "admin_cidrs must contain one or more IPv4 ranges, each narrower than /0, such as 10.0.0.0/16."
  }
}

variable "metrics_cidrs" {
  description = "The IPv4 ranges that may scrape metrics. Controllers serve metrics on the admin port, so these ranges can reach the admin API too."
  type        = set(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for cidr in var.metrics_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "metrics_cidrs must contain only IPv4 ranges narrower than /0, such as 10.0.0.0/16."
  }
}

variable "log_format" {
  description = "The log format of agents and controllers: text or json."
  type        = string
  default     = "text"
  nullable    = false

  validation {
    condition     = contains(["text", "json"], var.log_format)
    error_message = "log_format must be text or json."
  }
}

variable "size" {
  description = "The number of agents, preferably a multiple of three. Terraform resizes the group only when this value changes."
  type        = number
  default     = 3
  nullable    = false

  validation {
    condition     = var.size >= 3 && var.size <= 500 && var.size == floor(var.size)
    error_message = "size must be an integer from 3 (the minimum for three replicas) to 500."
  }
}

variable "instance_type" {
  description = "The agents' instance type."
  type        = string
  default     = "r7i.xlarge"
  nullable    = false
}

variable "control_instance_type" {
  description = "The control hosts' instance type."
  type        = string
  default     = "m7i.large"
  nullable    = false
}

variable "ami" {
  description = "The id of an AMI based on Amazon Linux 2023. Defaults to the latest Amazon Linux 2023 AMI at each apply."
  type        = string
  default     = null

  validation {
    condition     = var.ami == null || can(regex("^ami-[0-9a-f]+$", var.ami))
    error_message = "ami must be an AMI id, such as ami-0123abcd."
  }
}

variable "storage" {
  description = "Each agent's disk: a gp3 volume, or with instance_store, all of the instance's NVMe disks."
  type = object({
    instance_store = optional(bool, false)
    gib            = optional(number, 500)
    iops           = optional(number, 3000)
    mib_per_second = optional(number, 250)
  })
  default  = {}
  nullable = false

  validation {
    condition     = var.storage.gib >= 20 && var.storage.gib <= 65536
    error_message = "storage.gib must be from 20 to 65,536."
  }

  validation {
    condition     = var.storage.iops >= 3000 && var.storage.iops <= min(80000, 500 * var.storage.gib)
    error_message = "storage.iops must be from 3,000 to 80,000, and at most 500 per GiB."
  }

  validation {
    condition     = var.storage.mib_per_second >= 125 && var.storage.mib_per_second <= min(2000, var.storage.iops / 4)
    error_message = "storage.mib_per_second must be from 125 to 2,000, and at most a quarter of storage.iops."
  }
}

variable "placement_group" {
  description = "Whether agents launch in a partition placement group, whose partitions become their racks."
  type        = bool
  default     = false
  nullable    = false
}

variable "partitions" {
  description = "The partition count of the table `default`. It takes effect only when the cluster first starts."
  type        = number
  default     = 256
  nullable    = false

  validation {
    condition     = var.partitions >= 1 && var.partitions <= 16384 && var.partitions == floor(var.partitions)
    error_message = "partitions must be an integer from 1 to 16,384."
  }
}

variable "require_tls" {
  description = "Whether the Redis ports reject plaintext connections."
  type        = bool
  default     = false
  nullable    = false
}

variable "hook_timeout_seconds" {
  description = "The lifecycle hooks' heartbeat timeout: how long a hook stays open if no controller extends it."
  type        = number
  default     = 3600
  nullable    = false

  validation {
    # AWS ends a hook after 100 timeouts, even during a drain. The minimum of 600 s allows over 16 hours.
    condition     = var.hook_timeout_seconds >= 600 && var.hook_timeout_seconds <= 7200
    error_message = "hook_timeout_seconds must be from 600 to 7,200."
  }
}

variable "zookeeper" {
  description = "An external ZooKeeper ensemble, as HOST:PORT[,HOST:PORT...]. By default, the control hosts run one."
  type        = string
  default     = null

  validation {
    condition     = var.zookeeper == null || can(regex("^[A-Za-z0-9.-]+:[0-9]+(,[A-Za-z0-9.-]+:[0-9]+)*$", var.zookeeper))
    error_message = "zookeeper must be HOST:PORT[,HOST:PORT...], without a chroot path: the module appends its own."
  }
}

variable "vpc_endpoints" {
  description = "Creates the VPC endpoints that hosts need if they have no route to the internet. Set route_table_ids to the subnets' route tables."
  type        = object({ route_table_ids = list(string) })
  default     = null

  validation {
    condition     = try(length(var.vpc_endpoints.route_table_ids), 1) > 0
    error_message = "vpc_endpoints.route_table_ids must contain at least one route table id, for the S3 endpoint."
  }
}

variable "readable_buckets" {
  description = "The names of other buckets that agents may read, for restores and batch loads."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for name in var.readable_buckets : can(regex("^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$", name))])
    error_message = "readable_buckets must contain bucket names, not URLs, ARNs or patterns."
  }
}

variable "alarm_actions" {
  description = "The ARNs to notify when an alarm enters the ALARM or OK state, such as those of SNS topics."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for arn in var.alarm_actions : startswith(arn, "arn:")])
    error_message = "alarm_actions must contain only ARNs."
  }
}

variable "webhook" {
  description = "Also sends events to the controllers' webhook: a public DNS name that you point at the load balancer, and a publicly trusted ACM certificate for it."
  type        = object({ domain = string, certificate_arn = string })
  default     = null

  validation {
    condition     = var.webhook == null || can(regex("^[a-z0-9.-]+ arn:[a-z-]+:acm:", "${var.webhook.domain} ${var.webhook.certificate_arn}"))
    error_message = "webhook.domain must be a DNS name, and webhook.certificate_arn must be the ARN of an ACM certificate."
  }
}

variable "tags" {
  description = "Tags for every resource that supports tags."
  type        = map(string)
  default     = {}
  nullable    = false
}
