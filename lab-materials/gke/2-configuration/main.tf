terraform {
  required_providers {
    google     = { source = "registry.terraform.io/hashicorp/google", version = "~> 7.0" }
    kubernetes = { source = "registry.terraform.io/hashicorp/kubernetes", version = "~> 3.0" }
    helm       = { source = "registry.terraform.io/hashicorp/helm", version = "~> 3.0" }
  }
}

provider "google" {
  project = var.project
}

provider "kubernetes" {
  config_path    = "~/.kube/config"
  config_context = var.context
}

provider "helm" {
  kubernetes = { config_path = "~/.kube/config", config_context = var.context }
}

resource "kubernetes_namespace_v1" "lab" {
  metadata {
    name   = var.namespace
    labels = { "katib.kubeflow.org/metrics-collector-injection" = "enabled" }
  }
}

resource "google_service_account" "lab" {
  account_id = "${var.namespace}-pods"
}

resource "kubernetes_service_account_v1" "lab" {
  metadata {
    name        = "lab"
    namespace   = kubernetes_namespace_v1.lab.metadata[0].name
    annotations = { "iam.gke.io/gcp-service-account" = google_service_account.lab.email }
  }
}

resource "google_service_account_iam_member" "workload_identity" {
  service_account_id = "projects/${var.project}/serviceAccounts/${google_service_account.lab.email}"
  role               = "roles/iam.workloadIdentityUser"
  member             = "serviceAccount:${var.project}.svc.id.goog[${var.namespace}/lab]"
}

resource "google_storage_bucket" "bucket" {
  for_each                    = toset(["data", "results"])
  name                        = "${var.project}-${var.namespace}-${each.key}"
  location                    = var.region
  uniform_bucket_level_access = true
  public_access_prevention    = "enforced"
  force_destroy               = false # a bucket that holds anything is never deleted
}

resource "google_storage_bucket_iam_member" "lab" {
  for_each = google_storage_bucket.bucket
  bucket   = each.value.name
  role     = "roles/storage.objectUser"
  member   = "serviceAccount:${google_service_account.lab.email}"
}

# A pod mounts one of these claims if it runs as `lab` and has the annotation gke-gcsfuse/volumes: "true".
resource "kubernetes_persistent_volume_v1" "bucket" {
  for_each = google_storage_bucket.bucket
  metadata {
    name = each.value.name
  }
  spec {
    access_modes                     = ["ReadWriteMany"]
    capacity                         = { storage = "1Ti" } # required, and ignored
    storage_class_name               = "gcs-fuse"
    persistent_volume_reclaim_policy = "Retain"
    mount_options                    = ["implicit-dirs", "file-mode=666", "dir-mode=777"]
    persistent_volume_source {
      csi {
        driver        = "gcsfuse.csi.storage.gke.io"
        volume_handle = each.value.name
      }
    }
  }
}

resource "kubernetes_persistent_volume_claim_v1" "bucket" {
  for_each = kubernetes_persistent_volume_v1.bucket
  metadata {
    name      = each.key
    namespace = kubernetes_namespace_v1.lab.metadata[0].name
  }
  spec {
    access_modes       = ["ReadWriteMany"]
    storage_class_name = "gcs-fuse"
    volume_name        = each.value.metadata[0].name
    resources {
      requests = { storage = "1Ti" }
    }
  }
}

output "buckets" {
  value = { for role, bucket in google_storage_bucket.bucket : role => bucket.name }
}
