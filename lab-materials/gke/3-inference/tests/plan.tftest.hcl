mock_provider "helm" {}

variables {
  context   = "none"
  model_uri = "gs://bucket/granite-int8/"
}

run "vllm_from_the_lessons" {
  command = plan

  assert {
    condition     = strcontains(local.runtime.spec.containers[0].image, "vllm") && local.service.spec.predictor.model.storageUri == var.model_uri && !can(local.service.spec.predictor.model.storage)
    error_message = "The service is not lesson 06's, on the given model."
  }

  assert {
    condition     = !can(regex("LoadBalancer|NodePort", helm_release.inference.values[0])) && length([for each in local.locust : each if each.kind == "Deployment"]) == 2
    error_message = "Locust's master and workers are missing, or open to the internet."
  }
}

run "tgi_on_spot" {
  command = plan

  variables {
    engine = "tgi"
    spot   = true
  }

  assert {
    condition     = strcontains(local.runtime.spec.containers[0].image, "text-generation-inference") && output.plan_fields.api == "tgi"
    error_message = "TGI was not chosen."
  }

  assert {
    condition     = local.service.spec.predictor.nodeSelector["cloud.google.com/gke-spot"] == "true" && length(local.service.spec.predictor.tolerations) == 2
    error_message = "The service would not land on a spot GPU."
  }
}
