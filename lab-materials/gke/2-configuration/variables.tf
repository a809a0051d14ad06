variable "project" {
  type = string
}

variable "context" {
  description = "The cluster's context in ~/.kube/config, as stage 1's get_credentials command names it."
  type        = string
}

variable "region" {
  type    = string
  default = "us-central1"
}

variable "namespace" {
  type    = string
  default = "shrinklab"
}

variable "versions" {
  type    = object({ cert_manager = string, kserve = string, pipelines = string, katib = string })
  default = { cert_manager = "v1.17.2", kserve = "v0.17.1", pipelines = "2.16.1", katib = "v0.19.0" }
}
