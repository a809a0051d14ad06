mock_provider "google" {}

variables {
  project = "my-project"
}

run "closed_by_default" {
  command = plan

  assert {
    condition     = google_container_cluster.lab.private_cluster_config[0].enable_private_endpoint && google_container_cluster.lab.private_cluster_config[0].enable_private_nodes
    error_message = "The API or the nodes have a public address."
  }

  assert {
    condition     = keys(google_container_node_pool.pool) == ["cpu", "l4", "l4-spot", "t4"]
    error_message = "The default pools have changed."
  }
}

run "every_kind_of_pool" {
  command = plan

  variables {
    tpu_machine = "ct5lp-hightpu-4t"
    gpu_pools = {
      plain = { machine = "g2-standard-8", gpu = "nvidia-l4" }
      spot  = { machine = "g2-standard-8", gpu = "nvidia-l4", capacity = "spot" }
      old   = { machine = "n1-standard-8", gpu = "nvidia-tesla-t4", capacity = "preemptible" }
    }
  }

  assert {
    condition     = alltrue([for name in ["plain", "spot", "old", "tpu"] : google_container_node_pool.pool[name].autoscaling[0].min_node_count == 0])
    error_message = "An accelerator pool does not scale from zero."
  }
}

run "the_whole_internet_is_refused" {
  command = plan

  variables {
    authorized_networks = ["0.0.0.0/0"]
  }

  expect_failures = [var.authorized_networks]
}
