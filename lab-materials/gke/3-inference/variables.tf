variable "context" {
  description = "The cluster's context in ~/.kube/config."
  type        = string
}

variable "namespace" {
  type    = string
  default = "shrinklab"
}

variable "model_uri" {
  description = "The model's folder in stage 2's data bucket."
  type        = string

  validation {
    condition     = can(regex("^gs://.+/$", var.model_uri))
    error_message = "Give gs://bucket/folder/, with its last slash: KServe matches it as a prefix."
  }
}

variable "engine" {
  type    = string
  default = "vllm"

  validation {
    condition     = contains(["vllm", "tgi"], var.engine)
    error_message = "The engine is vllm or tgi."
  }
}

variable "gpu" {
  type    = string
  default = "nvidia-l4"
}

variable "spot" {
  type    = bool
  default = false
}
