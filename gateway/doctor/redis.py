from collections.abc import Iterator
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from gateway.doctor.findings import Finding, Setup

_PATIENCE = {"socket_timeout": 5, "socket_connect_timeout": 5}


def check_redis(setup: Setup) -> Iterator[Finding]:
    if not (url := setup.config.redis_url):
        yield Finding("ok", "redis", "none: limits are in memory, so no second server may use this database")
        return
    try:
        with Redis.from_url(url, protocol=2, retry=Retry(NoBackoff(), 0), **_PATIENCE) as client:
            client.eval("return cmsgpack.pack(1)", 0)  # what admission needs, on no key
            info: Any = client.info()
    except (ValueError, TypeError):
        yield Finding("FAIL", "redis", "--redis-url must look like redis://:password@host:6379/0")
        return
    except (RedisError, OSError) as error:
        yield Finding("FAIL", "redis", f"{error}; check --redis-url, and that Redis is up and runs scripts")
        return
    version, policy = f"Redis {info.get('redis_version')}", str(info.get("maxmemory_policy"))
    if info.get("cluster_enabled") or info.get("role", "master") != "master":
        yield Finding("FAIL", "redis", f"{version} is a replica or a cluster; use a single primary")
    elif info.get("maxmemory") and policy.startswith(
        "allkeys"
    ):  # our keys have no expiry for the others to see
        harm = "which closes admission until limits are rebuilt"
        yield Finding(
            "warn", "redis", f"{version} evicts by {policy}, {harm}; set maxmemory-policy noeviction"
        )
    else:
        yield Finding("ok", "redis", f"{version}, which will not evict our keys")
