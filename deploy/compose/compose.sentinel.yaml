# A primary, a replica and three sentinels: docker compose --file compose.yaml --file compose.sentinel.yaml up
x-group: &group
  SERVERS: >-
    ${STORES_NETWORK:-172.30.79}.11
    ${STORES_NETWORK:-172.30.79}.12
  SENTINELS: >-
    ${STORES_NETWORK:-172.30.79}.21
    ${STORES_NETWORK:-172.30.79}.22
    ${STORES_NETWORK:-172.30.79}.23

x-server: &server
  extends: {file: compose.yaml, service: redis}
  command: [sh, /etc/redis.sh, sentinel-server]

x-sentinel: &sentinel
  <<: *server
  command: [sh, /etc/redis.sh, sentinel]
  healthcheck:
    test: [CMD, sh, /etc/redis.sh, check-sentinel]
    start_period: 1m

services:
  saltgate:
    environment:
      SALTGATE_REDIS_URL: redis+sentinel://:${REDIS_PASSWORD}@${STORES_NETWORK:-172.30.79}.21,${STORES_NETWORK:-172.30.79}.22,${STORES_NETWORK:-172.30.79}.23/saltgate?sentinel_password=${REDIS_PASSWORD}
    depends_on:
      redis-2: {condition: service_healthy}
      sentinel-1: {condition: service_healthy}
      sentinel-2: {condition: service_healthy}
      sentinel-3: {condition: service_healthy}

  redis:
    command: [sh, /etc/redis.sh, sentinel-server]
    environment: {<<: *group, ADDRESS: "${STORES_NETWORK:-172.30.79}.11"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.11"}}
  redis-2:
    <<: *server
    environment: {<<: *group, ADDRESS: "${STORES_NETWORK:-172.30.79}.12"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.12"}}
  sentinel-1:
    <<: *sentinel
    environment: {<<: *group, ADDRESS: "${STORES_NETWORK:-172.30.79}.21"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.21"}}
  sentinel-2:
    <<: *sentinel
    environment: {<<: *group, ADDRESS: "${STORES_NETWORK:-172.30.79}.22"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.22"}}
  sentinel-3:
    <<: *sentinel
    environment: {<<: *group, ADDRESS: "${STORES_NETWORK:-172.30.79}.23"}
    networks: {stores: {ipv4_address: "${STORES_NETWORK:-172.30.79}.23"}}

# Servers remember each other by address, so those are fixed. Other containers get theirs from the upper half.
networks:
  stores:
    ipam:
      config: [{subnet: "${STORES_NETWORK:-172.30.79}.0/24", ip_range: "${STORES_NETWORK:-172.30.79}.128/25"}]
