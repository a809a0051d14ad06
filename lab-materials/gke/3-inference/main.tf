terraform {
  required_providers {
    helm = { source = "registry.terraform.io/hashicorp/helm", version = "~> 3.0" }
  }
}

provider "helm" {
  kubernetes = { config_path = "~/.kube/config", config_context = var.context }
}

locals {
  lessons   = "${path.module}/../.."
  serving   = { for text in split("\n---\n", file("${local.lessons}/06/inference-service.yaml")) : yamldecode(text).kind => yamldecode(text) }
  locust    = [for text in split("\n---\n", file("${local.lessons}/08/locust.yaml")) : yamldecode(text)]
  predictor = local.serving.InferenceService.spec.predictor

  engines = {
    vllm = { container = {}, args = local.predictor.model.args }
    tgi = {
      container = {
        image   = "ghcr.io/huggingface/text-generation-inference:3.3.4"
        command = ["/tgi-entrypoint.sh"]
        args    = ["--model-id=/mnt/models", "--port=8080"]
      }
      args = ["--max-total-tokens=4096"]
    }
  }
  runtime = merge(local.serving.ServingRuntime, {
    spec = merge(local.serving.ServingRuntime.spec, {
      containers = [merge(local.serving.ServingRuntime.spec.containers[0], local.engines[var.engine].container)]
    })
  })

  # Lesson 06's service, reading from GCS through workload identity in place of an S3 connection.
  service = merge(local.serving.InferenceService, {
    spec = {
      predictor = merge(local.predictor, {
        serviceAccountName = "lab"
        nodeSelector       = merge({ "cloud.google.com/gke-accelerator" = var.gpu }, var.spot ? { "cloud.google.com/gke-spot" = "true" } : {})
        tolerations        = concat(local.predictor.tolerations, var.spot ? [{ key = "cloud.google.com/gke-spot", operator = "Exists", effect = "NoSchedule" }] : [])
        model = merge(
          { for key, value in local.predictor.model : key => value if key != "storage" },
          { storageUri = var.model_uri, args = local.engines[var.engine].args },
        )
      })
    }
  })

  locustfile = {
    apiVersion = "v1"
    kind       = "ConfigMap"
    metadata   = { name = "shrinklab-locust" }
    data       = { "locustfile.py" = file("${local.lessons}/08/locustfile.py") }
  }
}

resource "helm_release" "inference" {
  name      = "inference"
  chart     = "${path.module}/../objects"
  namespace = var.namespace
  values    = [yamlencode({ objects = concat([local.runtime, local.service, local.locustfile], local.locust) })]
}

output "plan_fields" {
  description = "For the plan that starts a load test. See lab-materials/08."
  value = {
    url   = "http://${local.service.metadata.name}-predictor.${var.namespace}.svc"
    api   = var.engine == "tgi" ? "tgi" : "openai"
    model = local.service.metadata.name
  }
}
