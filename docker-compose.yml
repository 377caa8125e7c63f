# `docker compose up` serves the default model on localhost:8000. Settings are in .env.example,
# and the rest is in docs/deploy.md.

x-service: &service
  init: true # as process 1, a worker that is still loading would ignore SIGTERM
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  volumes: [mesh:/mesh]
  restart: unless-stopped
  stop_grace_period: 35s # beyond --grace-period

x-environment: &environment
  TOKENLOOM_HOST: 0.0.0.0
  TOKENLOOM_REGISTRY: registry:21001
  TOKENLOOM_MESH_TOKEN_FILE: /mesh/token # whichever service starts first creates it
  TOKENLOOM_METRICS_LISTEN_PORT: "9400"
  TOKENLOOM_LOG_FORMAT: ${LOG_FORMAT:-}

x-otlp-endpoint: &otlp-endpoint ${OTLP_ENDPOINT:-${COMPOSE_PROFILES:+http://jaeger:4317}}

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  start_period: 1h # a large model's download

x-monitoring: &monitoring
  profiles: [monitoring]
  restart: unless-stopped

services:
  registry:
    <<: *service
    build: { context: ., target: slim }
    command: [registry]
    environment: *environment
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, /opt/healthcheck.py, "21001"]
      start_period: 30s

  worker:
    <<: *service
    build: { context: ., target: worker }
    command: [worker]
    environment:
      <<: *environment
      TOKENLOOM_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      TOKENLOOM_THREADS: ${THREADS:-}
      TOKENLOOM_OTLP_ENDPOINT: *otlp-endpoint
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [mesh:/mesh, cache:/cache]
    depends_on: [registry]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, /opt/healthcheck.py, "21002"]

  store:
    <<: *service
    build: { context: ., target: slim }
    command: [store]
    working_dir: /data # so that a SQLite file with a relative path is in the volume
    environment:
      <<: *environment
      TOKENLOOM_STORE_TOKEN_FILE: /store/token
      TOKENLOOM_DATABASE: ${TOKENLOOM_DATABASE:-}
      TOKENLOOM_RETENTION: ${TOKENLOOM_RETENTION:-}
    volumes: [mesh:/mesh, store-token:/store, data:/data]
    depends_on: [registry, worker]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, /opt/healthcheck.py, "21003"]
      start_period: 1m

  gateway:
    <<: *service
    build: { context: ., target: slim }
    entrypoint: ${KEYS_DIR:+sh /opt/check_keys.sh} tokenloom
    command: [gateway]
    environment:
      <<: *environment
      TOKENLOOM_STORE: store:21003
      TOKENLOOM_STORE_TOKEN_FILE: /store/token
      TOKENLOOM_API_KEYS: ${API_KEYS:-}
      TOKENLOOM_IMAGE_HOSTS: ${IMAGE_HOSTS:-}
      TOKENLOOM_KEYS_FILE: ${KEYS_DIR:+/keys/keys.yaml}
      TOKENLOOM_OTLP_ENDPOINT: *otlp-endpoint
    volumes:
      - mesh:/mesh
      - store-token:/store
      # A folder, because a mounted file would not follow an editor that saves by renaming.
      - type: bind
        source: ${KEYS_DIR:-/dev/null}
        target: /keys
        read_only: true
        # Otherwise a wrong path would stop `up` before it replaces a gateway that needs no key.
        bind: { create_host_path: true }
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-50051}:50051
    depends_on: [registry, worker, store] # so it stops first, and its streams finish
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, /opt/healthcheck.py, "50051"]

  prometheus:
    <<: *monitoring
    build: deploy/prometheus
    volumes: [prometheus:/prometheus]
    ports: [127.0.0.1:9090:9090]

  grafana:
    <<: *monitoring
    build: deploy/grafana
    environment:
      # Anyone may look and nobody can log in, so there is no default password to change.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenloom.json
    ports: [127.0.0.1:3000:3000]

  jaeger:
    <<: *monitoring
    image: jaegertracing/jaeger:2.15.0
    ports: [127.0.0.1:16686:16686]

volumes:
  mesh: # the mesh token
  store-token: # which only the gateway and the store can read
  data: # the store's SQLite file
  cache: # models, packed weights and compiled kernels
  prometheus:
