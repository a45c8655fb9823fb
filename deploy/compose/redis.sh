#!/bin/sh
# What the containers of Redis or Valkey run. ADDRESS is the container's own, SERVERS and SENTINELS list those of
# its group, and REDISCLI_AUTH is the password, which is never an argument, because `ps` would show it.
set -eu
: "${ADDRESS:=0.0.0.0}"

# Nothing needs saving. Further settings come on standard input.
serve() {
  exec redis-server - <<END
bind $ADDRESS
save ""
maxmemory-policy noeviction
requirepass $REDISCLI_AUTH
masterauth $REDISCLI_AUTH
repl-diskless-sync-delay 0
repl-diskless-load swapdb
$(cat)
END
}

ask() {
  timeout 2 redis-cli -h "$@" 2>/dev/null
}

# A container keeps no role, so one that starts after a failover has to ask. In a new group it is the first server.
primary() {
  for host in $SENTINELS; do
    ask "$host" -p 26379 sentinel get-master-addr-by-name saltgate | grep -m 1 '^[0-9.]*\.[0-9]*$' && return
  done
  for host in $SERVERS; do
    ask "$host" role | grep -qx master && echo "$host" && return
  done
  echo "${SERVERS%% *}"
}

is_cluster_whole() {
  for host in $SERVERS; do
    [ "$(ask "$host" cluster info | grep -c -e state:ok -e slots_assigned:16384)" = 2 ] || return 1
  done
}

case $1 in
server)
  serve </dev/null
  ;;
sentinel-server)
  primary=$(primary)
  serve <<END
bind-source-addr $ADDRESS
$([ "$primary" = "$ADDRESS" ] || echo "replicaof $primary 6379")
END
  ;;
sentinel)
  # With a new id after each restart, the others would count it twice, and need more votes.
  umask 077
  cat >sentinel.conf <<END
bind $ADDRESS
bind-source-addr $ADDRESS
requirepass $REDISCLI_AUTH
sentinel myid $(echo "$ADDRESS" | sha1sum | cut -c 1-40)
sentinel monitor saltgate $(primary) 6379 2
sentinel auth-pass saltgate $REDISCLI_AUTH
sentinel down-after-milliseconds saltgate 3000
sentinel failover-timeout saltgate 10000
END
  exec redis-server sentinel.conf --sentinel
  ;;
cluster-server)
  serve <<END
bind-source-addr $ADDRESS
cluster-enabled yes
cluster-announce-ip $ADDRESS
cluster-node-timeout 3000
cluster-require-full-coverage no
cluster-replica-validity-factor 0
END
  ;;
form-cluster)
  if ask "${SERVERS%% *}" cluster info | grep -q 'slots_assigned:0'; then
    # shellcheck disable=SC2046,SC2086  # one argument for each server
    redis-cli --cluster create $(printf '%s:6379 ' $SERVERS) --cluster-replicas 1 --cluster-yes
  fi
  for _ in $(seq 60); do
    is_cluster_whole && exit
    sleep 1
  done
  echo "The cluster is not whole. To form it anew: docker compose down, without --volumes, and up." >&2
  exit 1
  ;;
check)
  ask "$ADDRESS" ping | grep -q PONG
  ;;
check-sentinel)
  ask "$ADDRESS" -p 26379 sentinel ckquorum saltgate | grep -q ^OK
  ;;
*)
  echo "Unknown role: $1" >&2
  exit 2
  ;;
esac
