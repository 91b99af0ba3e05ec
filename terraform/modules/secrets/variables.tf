variable "prefix" {
  description = "The prefix of the secrets' names."
  type        = string
}

variable "names" {
  description = "The names of the secrets to create."
  type        = set(string)
}

variable "tags" {
  description = "Tags for every secret."
  type        = map(string)
}
