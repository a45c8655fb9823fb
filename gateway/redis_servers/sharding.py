"""Which shard a tenant belongs to, and where in a cluster a shard lies. Every worker must agree on both."""

from functools import cache, lru_cache
from hashlib import blake2b
from itertools import count

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

SLOTS = REDIS_CLUSTER_HASH_SLOTS
_NEAR = 16  # slots. Looking for an exact one would take thousands of tries for each shard


@lru_cache(maxsize=65_536)
def shard_of(tenant_id: str, shards: int) -> int:
    return int.from_bytes(blake2b(tenant_id.encode(), digest_size=8).digest()) % shards


def slot_of(tag: str) -> int:
    return key_slot(tag.encode())


@cache
def hash_tag(shard: int, shards: int) -> str:
    """A tag whose slot is in the middle of the shard's equal part of all slots.

    So primaries with equal ranges of slots have equal numbers of shards, as nearly as those divide.
    """
    middle = SLOTS * (2 * shard + 1) // (2 * shards)
    tags = (f"{shard}/{shards}.{attempt}" for attempt in count())
    return next(tag for tag in tags if abs(slot_of(tag) - middle) <= _NEAR)
