variable "package" {
  description = "The path of the archive that `make dist` built."
  type        = string
}

variable "region" {
  description = "A region that has zones a, b and c."
  type        = string
  default     = "us-east-1"
}

variable "size" {
  description = "The number of agents."
  type        = number
  default     = 3
}

variable "ami" {
  description = "The id of an Amazon Linux 2023 AMI. Defaults to the latest."
  type        = string
  default     = null
}
