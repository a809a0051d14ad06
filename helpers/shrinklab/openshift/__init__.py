"""The cluster: the Kubernetes API, pod placement, KServe, Katib, Locust pods and the Kubeflow pipeline."""
