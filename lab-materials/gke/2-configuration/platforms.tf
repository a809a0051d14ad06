resource "helm_release" "cert_manager" {
  name             = "cert-manager"
  chart            = "oci://quay.io/jetstack/charts/cert-manager"
  version          = var.versions.cert_manager
  namespace        = "cert-manager"
  create_namespace = true
  values           = [yamlencode({ crds = { enabled = true } })]
}

resource "helm_release" "kserve_crd" {
  name             = "kserve-crd"
  chart            = "oci://ghcr.io/kserve/charts/kserve-crd"
  version          = var.versions.kserve
  namespace        = "kserve"
  create_namespace = true
}

# From v0.17 this chart holds no runtimes. Earlier ones create theirs before the webhook that must admit them is up.
resource "helm_release" "kserve" {
  name       = "kserve"
  chart      = "oci://ghcr.io/kserve/charts/kserve-resources"
  version    = var.versions.kserve
  namespace  = helm_release.kserve_crd.namespace
  depends_on = [helm_release.cert_manager]
  # With no Ingress, a model can be reached from inside the cluster only.
  values = [yamlencode({ kserve = { controller = { deploymentMode = "RawDeployment", gateway = { disableIngressCreation = true } } } })]
}

# Kubeflow publishes kustomize folders rather than charts. Their Services are all ClusterIP.
# A new disk belongs to root and the steps run as another user, so Argo is told to give each run's pods an fsGroup.
resource "terraform_data" "kubeflow" {
  triggers_replace = {
    CONTEXT   = var.context
    ARGO      = jsonencode({ data = { workflowDefaults = yamlencode({ spec = { securityContext = { fsGroup = 1001 } } }) } })
    CRDS      = "github.com/kubeflow/pipelines/manifests/kustomize/cluster-scoped-resources?ref=${var.versions.pipelines}"
    PIPELINES = "github.com/kubeflow/pipelines/manifests/kustomize/env/platform-agnostic?ref=${var.versions.pipelines}"
    KATIB     = "github.com/kubeflow/katib/manifests/v1beta1/installs/katib-standalone?ref=${var.versions.katib}"
  }

  provisioner "local-exec" {
    environment = self.triggers_replace
    command     = <<-EOT
      set -e
      kubectl --context "$CONTEXT" apply -k "$CRDS"
      kubectl --context "$CONTEXT" wait --for condition=established crd/applications.app.k8s.io
      kubectl --context "$CONTEXT" apply -k "$PIPELINES"
      kubectl --context "$CONTEXT" -n kubeflow patch configmap workflow-controller-configmap --type merge -p "$ARGO"
      kubectl --context "$CONTEXT" apply -k "$KATIB"
    EOT
  }

  provisioner "local-exec" {
    when        = destroy
    environment = self.triggers_replace
    command     = "for part in \"$KATIB\" \"$PIPELINES\" \"$CRDS\"; do kubectl --context \"$CONTEXT\" delete --ignore-not-found -k \"$part\"; done"
  }
}

# Stage 1 turns on GKE's own DCGM exporter. This puts the model servers' and Locust's metrics beside the GPUs'.
resource "helm_release" "metrics" {
  name      = "metrics"
  chart     = "${path.module}/../objects"
  namespace = kubernetes_namespace_v1.lab.metadata[0].name
  values = [yamlencode({
    objects = [
      for name, target in {
        models = { labels = { component = "predictor" }, port = 8080 }
        locust = { labels = { app = "shrinklab-locust", role = "master" }, port = 8089 }
        } : {
        apiVersion = "monitoring.googleapis.com/v1"
        kind       = "PodMonitoring"
        metadata   = { name = name }
        spec       = { selector = { matchLabels = target.labels }, endpoints = [{ port = target.port, interval = "15s" }] }
      }
    ]
  })]
}

resource "kubernetes_network_policy_v1" "metrics" {
  metadata {
    name      = "scrape-locust"
    namespace = kubernetes_namespace_v1.lab.metadata[0].name
  }
  spec {
    policy_types = ["Ingress"]
    pod_selector {
      match_labels = { app = "shrinklab-locust" }
    }
    ingress {
      from {
        namespace_selector {
          match_labels = { "kubernetes.io/metadata.name" = "gmp-system" }
        }
      }
    }
  }
}
