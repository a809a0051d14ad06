terraform {
  required_providers {
    google = { source = "registry.terraform.io/hashicorp/google", version = "~> 7.0" }
  }
}

provider "google" {
  project = var.project
  zone    = var.zone
  region  = join("-", slice(split("-", var.zone), 0, 2))
}

resource "google_compute_network" "lab" {
  name                    = var.name
  auto_create_subnetworks = false
}

resource "google_compute_subnetwork" "lab" {
  name                     = var.name
  network                  = google_compute_network.lab.id
  ip_cidr_range            = "10.10.0.0/20"
  private_ip_google_access = true
}

# Nodes have no public addresses. They pull images and models through this.
resource "google_compute_router" "lab" {
  name    = var.name
  network = google_compute_network.lab.id
}

resource "google_compute_router_nat" "lab" {
  name                               = var.name
  router                             = google_compute_router.lab.name
  nat_ip_allocate_option             = "AUTO_ONLY"
  source_subnetwork_ip_ranges_to_nat = "ALL_SUBNETWORKS_ALL_IP_RANGES"
}

resource "google_service_account" "nodes" {
  account_id = "${var.name}-nodes"
}

resource "google_project_iam_member" "nodes" {
  for_each = toset(["roles/container.defaultNodeServiceAccount", "roles/artifactregistry.reader"])
  project  = var.project
  role     = each.key
  member   = "serviceAccount:${google_service_account.nodes.email}"
}

resource "google_container_cluster" "lab" {
  name                     = var.name
  location                 = var.zone
  network                  = google_compute_network.lab.id
  subnetwork               = google_compute_subnetwork.lab.id
  datapath_provider        = "ADVANCED_DATAPATH" # enforces NetworkPolicies
  remove_default_node_pool = true
  initial_node_count       = 1
  deletion_protection      = false

  ip_allocation_policy {}

  private_cluster_config {
    enable_private_nodes    = true
    enable_private_endpoint = length(var.authorized_networks) == 0
  }

  master_authorized_networks_config {
    gcp_public_cidrs_access_enabled = false
    dynamic "cidr_blocks" {
      for_each = var.authorized_networks
      content {
        cidr_block = cidr_blocks.value
      }
    }
  }

  workload_identity_config {
    workload_pool = "${var.project}.svc.id.goog"
  }

  addons_config {
    gcs_fuse_csi_driver_config {
      enabled = true
    }
  }

  monitoring_config {
    enable_components = ["SYSTEM_COMPONENTS", "DCGM"]
    managed_prometheus {
      enabled = true
    }
  }
}

locals {
  pools = merge(
    { cpu = { machine = "e2-standard-8", gpu = null, min_nodes = 1, max_nodes = 3, capacity = "on-demand" } },
    { for name, pool in var.gpu_pools : name => merge(pool, { min_nodes = 0 }) },
    var.tpu_machine == null ? {} : {
      tpu = { machine = var.tpu_machine, gpu = null, min_nodes = 0, max_nodes = 1, capacity = "on-demand" }
    },
  )
  # GKE itself labels each pool with its accelerator and capacity, and taints it with nvidia.com/gpu or google.com/tpu.
  taints = { on-demand = [], spot = ["cloud.google.com/gke-spot"], preemptible = ["preemptible"] }
}

resource "google_container_node_pool" "pool" {
  for_each           = local.pools
  name               = each.key
  cluster            = google_container_cluster.lab.id
  initial_node_count = each.value.min_nodes

  autoscaling {
    min_node_count = each.value.min_nodes
    max_node_count = each.value.max_nodes
  }

  node_config {
    machine_type    = each.value.machine
    disk_size_gb    = 200
    spot            = each.value.capacity == "spot"
    preemptible     = each.value.capacity == "preemptible"
    service_account = google_service_account.nodes.email
    oauth_scopes    = ["https://www.googleapis.com/auth/cloud-platform"]
    # The label that NVIDIA's operator gives on OpenShift. The pipeline steers a ReadWriteOnce volume by it.
    labels = each.value.gpu == null ? {} : { "nvidia.com/gpu.present" = "true" }

    workload_metadata_config {
      mode = "GKE_METADATA"
    }

    dynamic "guest_accelerator" {
      for_each = compact([each.value.gpu])
      content {
        type  = guest_accelerator.value
        count = 1
        gpu_driver_installation_config {
          gpu_driver_version = "LATEST"
        }
      }
    }

    dynamic "taint" {
      for_each = local.taints[each.value.capacity]
      content {
        key    = taint.value
        value  = "true"
        effect = "NO_SCHEDULE"
      }
    }
  }
}

output "get_credentials" {
  value = "gcloud container clusters get-credentials ${var.name} --zone ${var.zone} --project ${var.project}"
}

output "placements" {
  description = "For each GPU pool, the kit's settings that select it."
  value = {
    for name, pool in var.gpu_pools : name => {
      node_selector = "cloud.google.com/gke-accelerator=${pool.gpu}"
      spot          = pool.capacity == "on-demand" ? "never" : "require"
      spot_label    = "cloud.google.com/gke-${pool.capacity == "preemptible" ? "preemptible" : "spot"}=true"
    }
  }
}
