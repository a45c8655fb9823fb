"""Gateways with PostgreSQL and Redis, and their engines on two nodes of Ray, all on this machine."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks import servers
from harness.programs import Postgres, Redis, running_postgres, running_redis, wait_for
from harness.ray_cluster import RAY_ENVIRONMENT, running_ray

_NODE_CPUS = 8  # only room for Ray to place replicas in: each sets its own threads
_TIERS = "--kv-cache-tokens", "32768", "--ram-cache-tokens", "0", "--disk-cache-tokens", "65536"
_LOAD_SECONDS = 900


@dataclass(frozen=True)
class Installation:
    gateways: list[servers.Saltgate]
    postgres: Postgres
    database_url: str
    redis: Redis

    def new_tenant(self, **options: Any) -> list[servers.Endpoint]:
        """At each gateway."""
        key = self.gateways[0].new_tenant(**options)[1].key
        endpoints = [servers.Endpoint(one.url, key) for one in self.gateways]
        wait_for(lambda: all(servers.answers(f"{one.url}/v1/models", key) for one in endpoints))
        return endpoints

    def total(self, pattern: str) -> float:
        """Of a metric, over the gateways."""
        return sum(one.metric(pattern) for one in self.gateways)


@contextmanager
def installation(
    models: Mapping[str, Mapping[str, object]],
    *arguments: str,
    gateways: int = 1,
    program: Path = servers.SALTGATE,
) -> Iterator[Installation]:
    """`models` are the tables of saltgate.toml. Call `restart_in_own_network` first.

    `program` is a release's `saltgate`, which lies beside the Python of its environment.
    """
    os.environ.update(RAY_ENVIRONMENT)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (settings := scratch / "saltgate.toml").write_text(tomlkit.dumps({"models": models}))
        postgres, redis = stack.enter_context(running_postgres()), stack.enter_context(running_redis())
        python, url = str(program.with_name("python")), postgres.new_database()
        cluster = stack.enter_context(running_ray(_NODE_CPUS, _NODE_CPUS, python=python))
        shared: servers.Command = ["--config", settings, "--speculative", "off", *_TIERS, *arguments]
        shared += ["--database-url", url, "--redis-url", redis.url, "--ray-address", cluster.address]
        shared += ["--cache-dir", scratch / "cache", "--weights-dir", scratch / "weights"]
        started = []
        for number in range(gateways):
            (folder := scratch / f"gateway-{number}").mkdir()
            started.append(stack.enter_context(servers.saltgate(folder, *shared, script=program)))
        wait_for(lambda: all(map(_reaches_every_replica, started)), _LOAD_SECONDS)
        yield Installation(started, postgres, url, redis)


def _reaches_every_replica(gateway: servers.Saltgate) -> bool:
    wanted = len(gateway.admin("GET", "/replicas")["data"])
    return gateway.metric('saltgate_replicas{.*state="ready"}') == wanted
