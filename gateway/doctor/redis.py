"""Checks Redis or Valkey: one server, a group under Sentinel, or a cluster."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from redis.exceptions import ResponseError

from saltgate.gateway.admission.operations import AdmissionStoreError
from saltgate.gateway.admission.redis import RedisStore
from saltgate.gateway.doctor.findings import Finding, Setup
from saltgate.gateway.redis_servers.pipeline import Pipeline
from saltgate.gateway.redis_servers.primaries import ClusterPrimaries, SentinelPrimary
from saltgate.gateway.redis_servers.program import Program
from saltgate.gateway.redis_servers.sharding import SLOTS
from saltgate.gateway.redis_servers.url import FAILURES, Address

_PLACE = "doctor"
_ADVICE = "check --redis-url, and that Redis is up, is a primary and runs scripts"


def check_redis(setup: Setup) -> Iterator[Finding]:
    if url := setup.config.redis_url:
        yield from asyncio.run(_findings(url))
    else:
        yield Finding("ok", "redis", "none: limits are in memory, so one server at a time uses this database")


async def _findings(url: str) -> list[Finding]:
    findings: list[Finding] = []
    stores: list[RedisStore] = []
    try:
        stores = RedisStore.shards(url, _PLACE)
        async for finding in _check(stores):
            findings.append(finding)
    except (AdmissionStoreError, *FAILURES) as error:
        findings.append(Finding("FAIL", "redis", f"{str(error) or 'it does not answer'}; {_ADVICE}"))
    for store in stores:
        await store.close()
    return findings


async def _check(stores: list[RedisStore]) -> AsyncIterator[Finding]:
    """Run the script on each shard, whose write a replica refuses. Then look at the primaries."""
    primaries, failures = stores[0].primaries, await RedisStore.try_all(stores)
    if failures:
        shards = ", ".join(map(str, failures))
        text = f"of {len(stores)} shards, these are closed: {shards}. {next(iter(failures.values()))}"
        yield Finding("FAIL", "redis", text)
    working = [store for shard, store in enumerate(stores) if shard not in failures]
    shares = Counter([await primaries.locate(store.slot) for store in working])
    for store in working:
        await store.delete()
    for address in shares:
        yield await _check_primary(primaries.at(address), address)
    if isinstance(primaries, SentinelPrimary):
        yield await _check_sentinels(primaries)
    elif isinstance(primaries, ClusterPrimaries):
        async for finding in _check_cluster(primaries, shares):
            yield finding


async def _check_primary(server: Pipeline, address: Address | None) -> Finding:
    running = await Program.of(server)
    program = f"{address}: {running}" if address else str(running)
    if running.replicates_scripts:
        return Finding("warn", "redis", f"{program} may hide lost writes if it fails over; use 7 or later")
    try:
        lines = (await server.call("INFO", "memory")).decode().splitlines()
    except ResponseError:
        text = f"{program} runs our scripts; this user may not ask whether it evicts keys"
        return Finding("ok", "redis", text)
    memory = dict(line.split(":", 1) for line in lines if ":" in line)
    policy = memory.get("maxmemory_policy", "")
    if int(memory.get("maxmemory", 0)) and policy.startswith("allkeys"):  # others spare keys with no expiry
        harm = "which closes admission until limits are rebuilt"
        text = f"{program} evicts by {policy}, {harm}; set maxmemory-policy noeviction"
        return Finding("warn", "redis", text)
    return Finding("ok", "redis", f"{program}, which will not evict our keys")


async def _check_sentinels(sentinels: SentinelPrimary) -> Finding:
    views, listed = await sentinels.views(), len(sentinels.url.seeds)
    answer = f"{len(views)} of {listed} sentinels answer"
    if not any(view.has_quorum for view in views):
        return Finding("warn", "redis", f"{answer}, and they have no quorum, so there can be no failover")
    if not (replicas := await sentinels.count_replicas()):
        return Finding("warn", "redis", f"{answer}, but know of no working replica to fail over to")
    text = f"{answer}, with a quorum; replicas that work: {replicas}"
    return Finding("ok" if len(views) == listed else "warn", "redis", text)


async def _check_cluster(
    cluster: ClusterPrimaries, shares: Counter[Address | None]
) -> AsyncIterator[Finding]:
    ranges = await cluster.ranges()
    if unserved := SLOTS - sum(len(one.slots) for one in ranges):
        yield Finding(
            "FAIL", "redis", f"{unserved} of the cluster's slots have no node; run redis-cli --cluster fix"
        )
    if alone := sorted({str(one.primary) for one in ranges if not one.replicas}):
        yield Finding("warn", "redis", f"no replica could take over from {', '.join(alone)}")
    for address in shares:
        with suppress(ResponseError):  # this user may not ask
            if b"yes" in await cluster.at(address).call("CONFIG", "GET", "cluster-require-full-coverage"):
                harm = "so while one primary is down, all tenants wait"
                yield Finding("warn", "redis", f"cluster-require-full-coverage is on, {harm}; set it to no")
                break
    counts = sorted(shares[primary] for primary in {one.primary for one in ranges})
    text = f"the cluster's primaries have {', '.join(map(str, counts))} of {cluster.url.shards} shards"
    if counts[0]:
        yield Finding("ok", "redis", text)
    else:
        remedy = f"give them equal ranges of slots, and the URL ?shards={len(counts)} or a multiple"
        yield Finding("warn", "redis", f"{text}; one without any does none of admission's work, so {remedy}")
