"""Checks the other servers that the gateway needs: Redis, Ray and the upstreams."""

import asyncio
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from saltgate.billing.pools.repository import all_replicas
from saltgate.gateway.admission.operations import AdmissionStoreError
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.backends.upstream import wire
from saltgate.gateway.backends.upstream.config import UpstreamConfig
from saltgate.gateway.cluster.address import check_reach
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.store import run_job

_PLACE = "doctor"
_PATIENCE_SECONDS = 10


def check_redis(setup: Setup) -> Iterator[Finding]:
    if not (url := setup.config.redis_url):
        yield Finding("ok", "redis", "none: limits are in memory, so one server at a time uses this database")
        return
    try:
        info = asyncio.run(_try_redis(url))
    except AdmissionStoreError as error:
        advice = "check --redis-url, and that Redis is up, is a single primary and runs scripts"
        yield Finding("FAIL", "redis", f"{error}; {advice}")
        return
    version, policy = f"Redis {info.get('redis_version')}", str(info.get("maxmemory_policy"))
    if not info:
        yield Finding("ok", "redis", "it runs our scripts; this user may not ask whether it evicts keys")
    elif info.get("maxmemory") and policy.startswith("allkeys"):  # other policies spare keys with no expiry
        harm = "which closes admission until limits are rebuilt"
        text = f"{version} evicts by {policy}, {harm}; set maxmemory-policy noeviction"
        yield Finding("warn", "redis", text)
    else:
        yield Finding("ok", "redis", f"{version}, which will not evict our keys")


async def _try_redis(url: str) -> dict[str, Any]:
    """Run the script, whose write a replica refuses and whose two keys a cluster does. Returns INFO."""
    await RedisStore.check(url, _PLACE)
    info = await (store := RedisStore(url, _PLACE)).server_info()
    await store.delete()
    return info


def check_ray(setup: Setup) -> Iterator[Finding]:
    """Check that Ray takes connections, and report the replicas as a running gateway last saw them."""
    if not (address := setup.config.ray_address):
        return
    check_reach(address)
    yield Finding("ok", "ray", f"{address} takes connections")
    for replica in run_job(setup.config.database_url, all_replicas) if setup.is_migrated else ():
        subject, status = f"replica {replica.number} of {replica.model}", replica.status
        if replica.model not in setup.config.pools:
            advice = f"unless another gateway does, use `saltgate replicas remove {replica.id} --force`"
            yield Finding("warn", subject, f"these settings do not serve its model; {advice}")
        elif status.phase == "ready":
            yield Finding("ok", subject, f"{replica.state}, on {status.host}")
        else:
            text = f"{status.phase} {status.detail}".strip() + "; watch it with `saltgate replicas list`"
            yield Finding("FAIL" if status.phase == "failed" else "warn", subject, text)


def check_upstreams(setup: Setup) -> Iterator[Finding]:
    for name, config in setup.models.items():
        if isinstance(config, UpstreamConfig):
            yield _ask_for_models(f"upstream {name}", config)


def _ask_for_models(subject: str, config: UpstreamConfig) -> Finding:
    headers = {"authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    try:
        # As a worker connects: with the system's certificates, and through no proxy.
        with httpx.Client(verify=ssl.create_default_context(), trust_env=False) as client:
            answer = client.get(f"{config.url}/models", headers=headers, timeout=_PATIENCE_SECONDS)
    except httpx.HTTPError as error:
        text = f"cannot reach {config.url}: {error}; check its URL, and that it is up"
        return Finding("FAIL", subject, text)
    if answer.status_code in (401, 403):
        return Finding("FAIL", subject, f"{config.url} refuses us; check its api_key in saltgate.toml")
    if answer.is_server_error and answer.status_code != 501:
        return Finding("FAIL", subject, f"{config.url} answers with status {answer.status_code}; see its log")
    listed = [model.id for model in wire.read_models(answer.content) or ()]
    if config.model in listed:
        return Finding("ok", subject, f"{config.url} serves {config.model}")
    if listed:
        advice = f"set its `model` in saltgate.toml to one that it does, such as {listed[0]}"
        return Finding("warn", subject, f"{config.url} does not list {config.model}; {advice}")
    text = f"{config.url} answers, but lists no models; check that it is the base URL"
    return Finding("warn", subject, text)
