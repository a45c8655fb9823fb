"""All that the fault run starts on loopback, and its tenants."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import httpx

from benchmarks import servers
from benchmarks.faults.seen import Tenant
from benchmarks.faults.topologies import TOPOLOGIES, Topology
from benchmarks.shifted_clock import set_clock
from harness.programs import Postgres, running_postgres
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.months import Calendar
from saltgate.gateway.redis_servers.sharding import shard_of

ENGINE, UPSTREAM = "tiny", "mock"
WORKERS = 2
TOP_UP = "0.0004"  # a few replies' worth, which keeps a prepaid tenant at the end of its credit

_RATES = {"input": "1", "cache_read": "0.1", "output": "5"}
_LIMITS = {"concurrent_requests": 2, "requests_per_minute": 10**6, "monthly_budget": "99"}
_MONTH_LEFT = timedelta(minutes=30)  # the jump past its end must be shorter than a lease


@dataclass
class Installation:
    gateway: servers.Saltgate
    postgres: Postgres
    standby: Postgres
    redis: Topology
    folder: Path
    database_url: str
    month_end: datetime
    tenants: list[Tenant] = field(default_factory=list)
    has_closed_the_month: bool = False

    @property
    def prepaid(self) -> list[Tenant]:
        return [tenant for tenant in self.tenants if tenant.is_prepaid]

    @property
    def clock_file(self) -> Path:
        return self.folder / "clock"

    def is_healthy(self) -> bool:
        """Whether each worker has the database, every shard and both models."""
        try:
            workers = self.gateway.admin("GET", "/health")["workers"]
            able = [one for one in workers if one["reaches_database"] and not one.get("closed_shards")]
            # Each of these asks on a new connection, and so of either worker.
            return len(workers) == len(able) == WORKERS and all(self._has_its_models() for _ in range(4))
        except httpx.HTTPError:
            return False

    def _has_its_models(self) -> bool:
        ready = servers.request("GET", f"{self.gateway.url}/health/ready", self.gateway.admin_key)
        return set(ready.raise_for_status().json()["models"].values()) == {"ready"}


@contextmanager
def running_installation(model: Path, topology: str) -> Iterator[Installation]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(servers.mock_upstream(folder))
        postgres = stack.enter_context(running_postgres(wal_keep_size="256MB"))  # for a standby to catch up
        standby = stack.enter_context(running_postgres(standby_of=postgres))
        redis = TOPOLOGIES[topology](stack)
        hosts = postgres.new_database().replace("@", f"@127.0.0.1:{standby.port},")
        database_url = f"{hosts}?target_session_attrs=read-write"
        month_end = Calendar().month_of(system_clock() + timedelta(days=1)).end
        set_clock(clock_file := folder / "clock", month_end - _MONTH_LEFT)
        flags = ["--database-url", database_url, "--redis-url", redis.url, "--workers", str(WORKERS)]
        flags += ["--model", str(model), "--served-model-name", ENGINE, "--threads", "1"]
        flags += ["--upstream", f"{UPSTREAM}={upstream.url}/v1"]
        gateway = stack.enter_context(servers.saltgate(folder, *flags, clock_file=clock_file))
        leased = {"per_million": _RATES | {"cache_write": {"1h": "2"}}, "min_cache_tokens": 16}
        gateway.admin("POST", "/prices", json={"model": ENGINE, **leased})
        gateway.admin("POST", "/prices", json={"model": UPSTREAM, "per_million": _RATES})
        gateway.admin("PATCH", "/billing", json={"seller": {"name": "Seller"}})  # or invoices stay drafts
        site = Installation(gateway, postgres, standby, redis, folder, database_url, month_end)
        site.tenants += _new_tenants(gateway, redis.shards)
        yield site


def _new_tenants(gateway: servers.Saltgate, shards: int) -> Iterator[Tenant]:
    """On each shard, some that are prepaid and some that are not. One more has limits of every other kind."""

    def on_each_shard(**terms: Any) -> Iterator[tuple[str, str, int]]:
        wanted = list(range(shards)) * (3 if shards == 1 else 1)
        while wanted:
            tenant_id, endpoint = gateway.new_tenant(**terms)
            if (shard := shard_of(tenant_id, shards)) in wanted:
                wanted.remove(shard)
                yield tenant_id, endpoint.key, shard

    yield from (Tenant(*one) for one in on_each_shard())
    for one in on_each_shard(credit=TOP_UP):
        yield Tenant(*one, is_prepaid=True, own_refusal="402 insufficient_credit")
    tenant_id, endpoint = gateway.new_tenant(credit=None, **_LIMITS)
    yield Tenant(
        tenant_id, endpoint.key, shard_of(tenant_id, shards), own_refusal="429 concurrency_limit_exceeded"
    )
