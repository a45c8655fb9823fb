# Three primaries, each with a replica: docker compose --file compose.yaml --file compose.cluster.yaml up
x-role: &role
  command: [sh, /etc/redis.sh, cluster-server]
  volumes: [/data]  # its place in the cluster, which `docker compose down` forgets

x-server: &server
  <<: *role
  extends: {file: compose.yaml, service: redis}

services:
  saltgate:
    environment:
      SALTGATE_REDIS_URL: redis+cluster://:${REDIS_PASSWORD}@${STORES_NETWORK:-172.30.79}.11,${STORES_NETWORK:-172.30.79}.12,${STORES_NETWORK:-172.30.79}.13
    depends_on:
      form-cluster: {condition: service_completed_successfully}

  form-cluster:
    extends: {file: compose.yaml, service: redis}
    command: [sh, /etc/redis.sh, form-cluster]
    restart: "no"
    healthcheck: {test: [NONE]}
    environment:
      SERVERS: >-
        ${STORES_NETWORK:-172.30.79}.11
        ${STORES_NETWORK:-172.30.79}.12
        ${STORES_NETWORK:-172.30.79}.13
        ${STORES_NETWORK:-172.30.79}.14
        ${STORES_NETWORK:-172.30.79}.15
        ${STORES_NETWORK:-172.30.79}.16
    depends_on:
      redis: {condition: service_healthy}
      redis-2: {condition: service_healthy}
      redis-3: {condition: service_healthy}
      redis-4: {condition: service_healthy}
      redis-5: {condition: service_healthy}
      redis-6: {condition: service_healthy}

  redis:
    <<: *role
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.11"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.11"}}
  redis-2:
    <<: *server
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.12"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.12"}}
  redis-3:
    <<: *server
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.13"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.13"}}
  redis-4:
    <<: *server
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.14"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.14"}}
  redis-5:
    <<: *server
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.15"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.15"}}
  redis-6:
    <<: *server
    environment: {ADDRESS: "${STORES_NETWORK:-172.30.79}.16"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.16"}}

# Servers remember each other by address, so those are fixed. Other containers get theirs from the upper half.
networks:
  stores:
    ipam:
      config: [{subnet: "${STORES_NETWORK:-172.30.79}.0/24", ip_range: "${STORES_NETWORK:-172.30.79}.128/25"}]
