# Written by `make generate`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bert-qa-sa
  labels:
    app.kubernetes.io/managed-by: shrinklab
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bert-qa-view-role
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
rules:
- apiGroups:
  - serving.kserve.io
  resources:
  - inferenceservices
  resourceNames:
  - bert-qa
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bert-qa-view
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: bert-qa-view-role
subjects:
- kind: ServiceAccount
  name: bert-qa-sa
---
apiVersion: v1
kind: Secret
metadata:
  name: bert-qa-token
  labels:
    app.kubernetes.io/managed-by: shrinklab
    opendatahub.io/dashboard: 'true'
  annotations:
    kubernetes.io/service-account.name: bert-qa-sa
type: kubernetes.io/service-account-token
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: bert-qa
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
    containers:
    - name: kserve-container
      image: example.com/you/bert-qa:1
      args:
      - --model_name=bert-qa
      resources:
        requests:
          cpu: '1'
          memory: 4Gi
        limits:
          cpu: '2'
          memory: 4Gi
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
