# A cluster on the CPU. See docs/guides/compose.md.
#
#   docker compose up --detach --wait --scale decode=3
#   export SPLITBATCH_URL=http://127.0.0.1:8000
#   export SPLITBATCH_API_KEY=$(docker compose exec -T api cat /srv/key/key)
#   splitbatch submit examples/chat.jsonl --wait
name: splitbatch

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  SPLITBATCH_MODEL: ${SPLITBATCH_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  SPLITBATCH_DEVICE: cpu
  # These come from your shell or .env, if they are set there. With no key, one is generated.
  SPLITBATCH_ADAPTER:
  SPLITBATCH_API_KEY:
  SPLITBATCH_DTYPE:
  SPLITBATCH_ENCRYPT_KV:
  SPLITBATCH_GENERATION_CONFIG:
  SPLITBATCH_KV_CACHE_TOKENS:
  SPLITBATCH_KV_TRANSPORT:
  SPLITBATCH_MAX_MODEL_LEN:
  SPLITBATCH_MEDIA_HOST:
  SPLITBATCH_REVISION:
  SPLITBATCH_THREADS:
  HF_TOKEN:

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30m # the first start downloads the model

x-store-service: &store-service
  <<: *service
  volumes: ["jobs:/srv/jobs", "cache:/srv/cache", "key:/srv/key", "redis:/srv/redis"]
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    SPLITBATCH_COORDINATOR_URL: tcp://coordinator:7000
    SPLITBATCH_URL: http://api:8000 # for the health check
  volumes: ["cache:/srv/cache", "key:/srv/key"]
  depends_on:
    api: {condition: service_healthy}
    coordinator: {condition: service_healthy}
  stop_grace_period: 30s # to drain; rows that take longer are run again elsewhere
  healthcheck:
    <<: *check
    test: [CMD, sh, /opt/splitbatch/with-key.sh, python, /opt/splitbatch/worker_ready.py]

services:
  # It has a socket in its volume and no port: any user of a Linux host can reach a container's.
  redis:
    image: redis:7.2-alpine
    command: >-
      redis-server --dir /data --appendonly yes
      --port 0 --unixsocket /data/redis.sock --unixsocketperm 666
    network_mode: none
    restart: unless-stopped
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, -s, /data/redis.sock, ping]
      interval: 2s
      retries: 30

  api:
    <<: *store-service
    command: [splitbatch, api]
    environment:
      <<: *environment
      SPLITBATCH_HOST: 0.0.0.0
      SPLITBATCH_PORT: "8000"
      SPLITBATCH_REDIS_URL: unix:///srv/redis/redis.sock
    ports: ["127.0.0.1:${SPLITBATCH_PORT:-8000}:8000"]
    healthcheck:
      <<: *check
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get('http://127.0.0.1:8000/health', trust_env=False).raise_for_status()

  coordinator:
    <<: *store-service
    command: [splitbatch, coordinator]
    environment:
      <<: *environment
      SPLITBATCH_COORDINATOR_URL: tcp://0.0.0.0:7000
      SPLITBATCH_REDIS_URL: unix:///srv/redis/redis.sock
    healthcheck:
      <<: *check
      # It only looks for the listener: the coordinator would log a connection without the key.
      test:
        - CMD
        - python
        - -c
        - >-
          import psutil;
          assert 7000 in [c.laddr.port for c in psutil.net_connections() if c.status == 'LISTEN']

  prefill:
    <<: *worker
    command: [splitbatch, worker, --role, prefill]

  decode:
    <<: *worker
    command: [splitbatch, worker, --role, decode]

volumes:
  jobs: # the job store
  cache: # models and compiled kernels
  key:
  redis:
