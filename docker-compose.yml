# docker compose up                            serves the default model on localhost:8000
# MODEL=... docker compose up --scale worker=2

x-mesh: &mesh
  TOKENLOOM_HOST: 0.0.0.0
  TOKENLOOM_REGISTRY: registry:21001
  # Only this stack is on its network, and only the gateway is published.
  TOKENLOOM_INSECURE: "true"

services:
  registry:
    build: { context: ., target: slim }
    command: [registry]
    environment: *mesh
    restart: unless-stopped

  worker:
    build: { context: ., target: worker }
    command: [worker]
    environment:
      <<: *mesh
      TOKENLOOM_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/home/tokenloom/.cache # models and compiled kernels
    restart: unless-stopped
    stop_grace_period: 35s

  gateway:
    build: { context: ., target: slim }
    command: [gateway]
    environment:
      <<: *mesh
      TOKENLOOM_API_KEYS: ${API_KEYS:-}
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    restart: unless-stopped
    stop_grace_period: 35s

volumes:
  cache:
