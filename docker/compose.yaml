# From the repository's root: docker compose -f docker/compose.yaml up --build --detach
# docs/containers.md explains the three variables.
name: gptclf

x-gptclf: &gptclf
  image: gptclf:cpu
  pull_policy: never # the service `ray` builds it
  init: true # Ray leaves processes to be reaped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 60s # the server drains its requests for up to 25 s, and Ray its node for 30
  volumes: [store:/store]

x-ray: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret}

x-key: &api-key
  GPTCLF_API_KEY: ${GPTCLF_API_KEY:?set it to a random secret}

services:
  ray:
    <<: *gptclf
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BAKE: &base ${GPTCLF_BASE:?set it to a base, such as gpt2}
    command: [ray, start, --head, --block, --dashboard-host, 0.0.0.0]
    environment: *ray-token
    shm_size: 2g
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      # The agent, which starts last and without which no job is accepted.
      test: [CMD, wget, --quiet, -O-, "http://127.0.0.1:52365/api/healthz"]
      start_period: 1m

  job: # docker compose run --rm job [DATA] [OPTIONS]
    <<: *gptclf
    profiles: [job]
    restart: "no"
    entrypoint: [gptclf, submit, --address, "http://ray:8265", --device, cpu, --base, *base]
    environment: *ray-token
    depends_on:
      ray: { condition: service_healthy }

  server:
    <<: *gptclf
    command: [gptclf, serve, --host, 0.0.0.0, --base, *base] # with a base, it starts before any job
    environment: *api-key
    shm_size: 1g
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, wget, --quiet, -O-, "http://127.0.0.1:8000/health"]
      start_period: 3m

  exporter:
    <<: *gptclf
    command: [gptclf, exporter, --host, 0.0.0.0]
    environment: *api-key
    volumes: [store:/store:ro]
    ports: ["127.0.0.1:9108:9108"]
    healthcheck:
      test: [CMD, wget, --quiet, -O-, "http://127.0.0.1:9108/health"]
      start_period: 1m

  prometheus:
    image: prom/prometheus:v3.5.0
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    secrets: [api_key]
    volumes:
      - ../monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]

secrets:
  api_key:
    environment: GPTCLF_API_KEY

volumes:
  store:
  metrics:
