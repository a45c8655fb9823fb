# Saltgate with its stores and telemetry, on one machine. Run ./make-env once, then `docker compose up`.
name: saltgate

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # the default never rotates, and each request is a line

services:
  saltgate:
    <<: *service
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    environment:
      SALTGATE_ADMIN_KEY: ${SALTGATE_ADMIN_KEY:?run ./make-env}
      SALTGATE_DATABASE_URL: postgresql://saltgate:${POSTGRES_PASSWORD:?run ./make-env}@postgres:5432/saltgate
      SALTGATE_REDIS_URL: redis://:${REDIS_PASSWORD:?run ./make-env}@redis:6379
      SALTGATE_METRICS_PORT: 9464
      SALTGATE_OTLP_ENDPOINT: http://collector:4318
      # These are passed on if .env has them.
      SALTGATE_STRIPE_KEY:
      SALTGATE_STRIPE_WEBHOOK_SECRET:
      SALTGATE_ALERT_SECRET:
      SALTGATE_ENCRYPTION_KEY:
      SALTGATE_SMTP_URL:
      SALTGATE_PUBLIC_URL:
      SALTGATE_MAIL_FROM:
      HF_TOKEN:
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    networks: [default, stores]
    volumes:
      - data:/var/lib/saltgate  # its spool may hold records that the database lacks
      - ./saltgate.toml:/etc/saltgate/saltgate.toml:ro
    read_only: true
    tmpfs: [/tmp]
    shm_size: 1gb
    cap_drop: [ALL]
    stop_grace_period: 90s  # see drain_seconds in saltgate.toml
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/health/ready")
      interval: 10s
      timeout: 5s
      start_period: 30m  # the first start downloads the model
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      collector: {condition: service_started}

  postgres:
    <<: *service
    image: postgres:15.19
    environment:
      POSTGRES_USER: saltgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-env}
    networks: [stores]
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256mb
    stop_grace_period: 60s
    healthcheck:
      # Over TCP, because the server that sets up a new volume answers on its socket and then stops.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=saltgate]
      interval: 5s
      start_period: 5m

  redis:
    <<: *service
    image: ${REDIS_IMAGE:-redis:7.2.14-alpine}  # or Valkey's, which has Redis's commands too
    user: "999"  # the server's own, in both images
    command: [sh, /etc/redis.sh, server]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run ./make-env}
    networks: [stores]
    volumes: ["./redis.sh:/etc/redis.sh:ro"]
    healthcheck:
      test: [CMD, sh, /etc/redis.sh, check]
      interval: 5s

  collector:
    <<: *service
    image: otel/opentelemetry-collector:0.141.0
    command: [--config=/etc/collector.yaml]
    volumes: ["./collector.yaml:/etc/collector.yaml:ro"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["${PROMETHEUS_ADDRESS:-127.0.0.1:9090}:9090"]
    volumes:
      - prometheus:/prometheus
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro

  grafana:
    <<: *service
    image: grafana/grafana:12.3.3
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/saltgate.json
      # Each of these would call out.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["${GRAFANA_ADDRESS:-127.0.0.1:3000}:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro

networks:
  stores: {internal: true}

volumes:
  data:
  postgres:
  prometheus:
  grafana:
