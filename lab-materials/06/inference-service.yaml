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
    - python3
    - -I
    - -c
    - "\"\"\"Start a model server only if its folder holds one whole model. Usage: FOLDER COMMAND...\n\nKServe downloads whatever\
      \ is below a prefix, also in the middle of an upload. This file is the command of the server's\ncontainer, so it uses\
      \ the standard library alone, and writes nothing.\n\"\"\"\n\nimport hashlib\nimport json\nimport os\nimport re\nimport\
      \ sys\nfrom concurrent.futures import ThreadPoolExecutor\nfrom pathlib import Path\n\nMANIFEST = \"shrinklab-manifest.json\"\
      \nVARIABLE = \"MODEL_SHA256\"  # JSON: the digests that were deployed, by file\nREFUSED = 65\n# The files that change\
      \ what a server loads.\nLOADED = re.compile(\n    r\".*\\.(safetensors|index\\.json|jinja)|(\\w*config|tokenizer|vocab|special_tokens_map|added_tokens)\\\
      .json\"\n    r\"|chat_template\\.json|tokenizer\\.model|merges\\.txt\"\n)\n\n\ndef sha256(path: Path) -> str:\n    digest\
      \ = hashlib.sha256()\n    if path.is_file():  # KServe does not download an empty file\n        with path.open(\"rb\"\
      ) as file:\n            while block := file.read(2**20):\n                digest.update(block)\n    return digest.hexdigest()\n\
      \n\ndef fault(folder: Path) -> str:\n    try:\n        manifest = json.loads((folder / MANIFEST).read_bytes())\n   \
      \     files = {name: entry[\"sha256\"] for name, entry in manifest[\"files\"].items()}\n    except (OSError, ValueError,\
      \ KeyError, TypeError):\n        return \"it has no manifest\"\n    if not manifest.get(\"complete\"):\n        return\
      \ \"it was withdrawn\" if manifest.get(\"withdrawn\") else \"an upload was replacing it\"\n    if json.loads(os.environ.get(VARIABLE,\
      \ \"null\")) not in (None, files):\n        return \"it has been replaced since it was deployed\"\n    with ThreadPoolExecutor(4)\
      \ as pool:\n        found = dict(pool.map(lambda name: (name, sha256(folder / name)), files))\n    wrong = [name for\
      \ name in files if found[name] != files[name]]\n    wrong += [path.name for path in folder.iterdir() if path.name not\
      \ in files and LOADED.fullmatch(path.name)]\n    return f\"{wrong[0]} is missing, or is not this model's\" if wrong\
      \ else \"\"\n\n\nif __name__ == \"__main__\":\n    if cause := fault(Path(sys.argv[1])):\n        print(f\"The downloaded\
      \ model is not served: {cause}. Once it is uploaded, deploy it again.\", file=sys.stderr)\n        sys.exit(REFUSED)\n\
      \    os.execvp(sys.argv[2], sys.argv[2:])\n"
    - /mnt/models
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
    terminationMessagePolicy: FallbackToLogsOnError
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
