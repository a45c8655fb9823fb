"""Finds the workers of release 0.1.0 that still run, and would count apart under their own keys.

Their rows in the registry never expire, so only their heartbeats in Redis tell them from the dead.
"""

import msgspec

from saltgate.gateway.admission.operations import SILENCE_MS
from saltgate.gateway.redis_servers.primaries import Primaries
from saltgate.gateway.redis_servers.url import FAILURES


async def running_workers(primaries: Primaries, place: str, now_ms: int) -> set[str]:
    """Raises `ConnectionError` if Redis cannot be asked."""
    if primaries.url.kind == "cluster":  # which they could not use
        return set()
    try:
        packed = await (await primaries.serving(0)).call("HGET", f"saltgate:{place}:admission:v2", "workers")
    except FAILURES as error:
        raise ConnectionError(f"cannot use Redis: {error}") from error
    workers = (packed and msgspec.msgpack.decode(packed)) or {}  # Lua packs an empty table as a list
    return {worker_id for worker_id, one in workers.items() if one["seen_ms"] + SILENCE_MS > now_ms}
