# The Dockerfile's three targets. None is published: build them, and push them to your registry.
images:
  slim: tokenloom-slim:local
  worker: tokenloom-worker:local
  workerGpu: tokenloom-worker-gpu:local
  pullSecrets: [] # names of Secrets

# One Deployment each. An entry may also override anything under `worker`.
#   name:  what callers ask for; lower-case letters, digits, dots and hyphens
#   model: a hub id or, with `modelClaim`, a folder in that volume
#   modelClaim: a PersistentVolumeClaim, which is mounted read-only at /models
#   engine: runs the model in vLLM or llama.cpp, in the worker's pod. `gpus` and `resources` are
#     then the engine's, and `env` stays the worker's.
#     name: vllm or llama.cpp. For llama.cpp, `model` is a hub id of GGUF files, with an optional
#       :QUANT, or a GGUF file in `modelClaim`
#     tokenizer: a hub id, a path under /models, or `none`. With a tokenizer, any stream can move to
#       another replica. Default: `model` for vLLM. For a GGUF, name the model that it was made from
#     args, env: more arguments and variables for the engine
#     image: default: the makers' own, at the tag in templates/_engine.tpl
#     workerResources: default: requests of half a core and 512Mi
models:
  - name: smollm2
    model: HuggingFaceTB/SmolLM2-360M-Instruct

secrets:
  apiKeys: [] # default: one is generated, unless there is a keys file
  # The entries of a keys file: `name`, `key`, and optionally `models`, `max_concurrent`,
  # `tokens_per_minute` and `min_priority`. A change reaches the gateways with no restart.
  keys: []
  hfToken: ""
  # Your own Secret in place of these, with `mesh-token`, `api-keys` and, if needed, `hf-token`
  # and `store-token`.
  existingSecret: ""
  # Your own Secret with `keys.yaml`, in place of `keys`. It may be the same as `existingSecret`,
  # which then needs no `api-keys`.
  existingKeysSecret: ""

# Seconds that live generations may go on after a worker or gateway is told to stop.
gracePeriodSeconds: 30

# Variables for every pod, such as TOKENLOOM_LOG_FORMAT. Each kind of pod has an `env` too.
env: {}

worker:
  replicas: 2 # so that a stream has somewhere to go
  gpus: 0 # for each replica. The model is split between them
  autoscaling:
    maxReplicas: 0 # above `replicas`, it turns autoscaling on
    targetWaiting: 4 # generations in each replica's queue
  # An update starts a new replica before it stops an old one. With no GPU to spare, turn it off.
  surge: true
  startupSeconds: 1800 # to download and load the model
  cacheClaim: "" # keeps downloads, packed weights, kernels and compared layers' outcomes between pods
  # Threads follow the CPU limit, or else the request. The KV cache grows to a quarter of the free
  # memory, so on a shared node set a memory limit or TOKENLOOM_KV_CACHE_GB.
  resources:
    requests: { cpu: 2, memory: 4Gi }
  env: {}
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: { cpu: 500m, memory: 256Mi }
  env: {} # such as TOKENLOOM_IMAGE_HOSTS: cdn.example.com
  nodeSelector: {}
  tolerations: []

# Keeps responses, files and batches in your PostgreSQL. With no database, nothing is stored.
store:
  databaseUrl: "" # postgresql://USER:PASSWORD@HOST/NAME. It goes into the chart's Secret
  existingSecret: "" # your own Secret with that URL, in place of `databaseUrl`
  existingSecretKey: database-url
  retention: 7d
  replicas: 2
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  env: {}
  nodeSelector: {}
  tolerations: []

registry:
  replicas: 2
  resources:
    requests: { cpu: 50m, memory: 128Mi }
  env: {}
  nodeSelector: {}
  tolerations: []

# Only this release's pods may reach its registries and workers, and only its gateways its stores.
# These lists hold further peers.
networkPolicy:
  enabled: true
  gatewayFrom: [] # default: anyone
  meshFrom: [] # Python callers that talk to the workers themselves
  metricsFrom:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
