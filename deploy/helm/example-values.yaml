# A hub model on GPUs that scales with its queue, a fine-tune on CPUs from a volume, a large model in
# vLLM, and a GGUF in llama.cpp. Responses and batches are stored in PostgreSQL.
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
  - name: qwen3-32b
    model: Qwen/Qwen3-32B
    gpus: 4
    engine: { name: vllm, args: [--max-model-len, 32768] }
    resources:
      requests: { cpu: 8, memory: 96Gi }
  - name: qwen3-4b
    model: Qwen/Qwen3-4B-GGUF:Q4_K_M
    engine: { name: llama.cpp, tokenizer: Qwen/Qwen3-4B, args: [--ctx-size, 16384] }
    resources:
      limits: { cpu: 8, memory: 16Gi }

store:
  existingSecret: tokenloom-database # its key `database-url` holds a postgresql:// URL
  retention: 30d

env:
  TOKENLOOM_LOG_FORMAT: json
