# A hub model on GPUs that scales with its queue, and a fine-tune on CPUs from a volume.
models:
  - name: qwen3-8b
    model: Qwen/Qwen3-8B
    gpus: 1
    autoscaling: { maxReplicas: 8 }
    resources:
      requests: { memory: 24Gi }
  - name: support-v1.2
    modelClaim: checkpoints
    model: support/final
    resources:
      limits: { cpu: 8, memory: 16Gi }
    env: { TOKENLOOM_QUANTIZE: int8, TOKENLOOM_MAX_MODEL_LEN: 4096 }

env:
  TOKENLOOM_LOG_FORMAT: json
