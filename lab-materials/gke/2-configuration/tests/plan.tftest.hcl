mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = { email = "shrinklab-pods@my-project.iam.gserviceaccount.com" }
  }
}
mock_provider "kubernetes" {}
mock_provider "helm" {}

variables {
  project = "my-project"
  context = "none"
}

run "private_and_kept" {
  command = plan

  assert {
    condition     = alltrue([for bucket in google_storage_bucket.bucket : !bucket.force_destroy && bucket.public_access_prevention == "enforced"])
    error_message = "A bucket could be made public, or destroyed with its contents."
  }

  assert {
    condition     = kubernetes_namespace_v1.lab.metadata[0].labels["katib.kubeflow.org/metrics-collector-injection"] == "enabled"
    error_message = "Katib would collect no metrics."
  }

  assert {
    condition     = yamldecode(helm_release.kserve.values[0]).kserve.controller.gateway.disableIngressCreation
    error_message = "KServe would open models to the internet."
  }

  assert {
    condition     = yamldecode(jsondecode(terraform_data.kubeflow.triggers_replace.ARGO).data.workflowDefaults).spec.securityContext.fsGroup > 0
    error_message = "A pipeline's steps could not write to a new disk."
  }

  assert {
    condition     = var.versions.pipelines != "2.14.3" && endswith(helm_release.kserve.chart, "/kserve-resources")
    error_message = "KFP 2.14.3 needs a MinIO image that is gone, and KServe's older chart races its own webhook."
  }
}
