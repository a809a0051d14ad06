variable "project" {
  type = string
}

variable "zone" {
  description = "One zone, so that every volume is in reach of every GPU. It must offer the pools' machines."
  type        = string
  default     = "us-central1-a"
}

variable "name" {
  type    = string
  default = "shrinklab"
}

variable "authorized_networks" {
  description = "The addresses that may reach the Kubernetes API. With none, it has no public endpoint."
  type        = list(string)
  default     = []

  validation {
    condition     = alltrue([for cidr in var.authorized_networks : try(tonumber(split("/", cidr)[1]) >= 16, false)])
    error_message = "Give your own networks, as CIDR blocks no wider than /16."
  }
}

variable "gpu_pools" {
  description = "Each scales from zero. `capacity` is on-demand, spot or preemptible."
  type = map(object({
    machine   = string
    gpu       = string
    max_nodes = optional(number, 2)
    capacity  = optional(string, "on-demand")
  }))
  default = {
    t4      = { machine = "n1-standard-8", gpu = "nvidia-tesla-t4" }
    l4      = { machine = "g2-standard-8", gpu = "nvidia-l4" }
    l4-spot = { machine = "g2-standard-8", gpu = "nvidia-l4", capacity = "spot" }
  }

  validation {
    condition     = alltrue([for pool in var.gpu_pools : contains(["on-demand", "spot", "preemptible"], pool.capacity)])
    error_message = "A pool's capacity is on-demand, spot or preemptible."
  }
}

variable "tpu_machine" {
  description = "A single-host TPU machine, such as ct5lp-hightpu-4t. Null means no TPU pool."
  type        = string
  default     = null
}
