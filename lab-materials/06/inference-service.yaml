# Written by `make generate`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: granite-int8
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
spec:
  annotations:
    prometheus.io/port: '8080'
    prometheus.io/path: /metrics
  multiModel: false
  supportedModelFormats:
  - name: vLLM
  containers:
  - name: kserve-container
    image: docker.io/vllm/vllm-openai:v0.36.0
    command:
    - vllm
    - serve
    - /mnt/models
    args:
    - --port=8080
    - --served-model-name={{.Name}}
    env:
    - name: HOME
      value: /tmp
    - name: USER
      value: vllm
    ports:
    - containerPort: 8080
      protocol: TCP
    volumeMounts:
    - name: shm
      mountPath: /dev/shm
  volumes:
  - name: shm
    emptyDir:
      medium: Memory
      sizeLimit: 2Gi
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: granite-int8-sa
  labels:
    app.kubernetes.io/managed-by: shrinklab
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: granite-int8-view-role
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
rules:
- apiGroups:
  - serving.kserve.io
  resources:
  - inferenceservices
  resourceNames:
  - granite-int8
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: granite-int8-view
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: granite-int8-view-role
subjects:
- kind: ServiceAccount
  name: granite-int8-sa
---
apiVersion: v1
kind: Secret
metadata:
  name: granite-int8-token
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
  annotations:
    kubernetes.io/service-account.name: granite-int8-sa
type: kubernetes.io/service-account-token
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: granite-int8
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment
    security.opendatahub.io/enable-auth: 'true'
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 1
    tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
    model:
      modelFormat:
        name: vLLM
      runtime: granite-int8
      storage:
        key: minio-models
        path: granite-int8/
      args:
      - --max-model-len=4096
      resources:
        requests:
          cpu: '1'
          memory: 8Gi
        limits:
          cpu: '4'
          memory: 12Gi
          nvidia.com/gpu: '1'
    deploymentStrategy:
      type: Recreate
