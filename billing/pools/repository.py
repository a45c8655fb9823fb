"""The tables of pools and replicas, and their queries."""

from sqlalchemy import Column, ForeignKey, UniqueConstraint

from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.pools.schemas import ConfiguredReplica, Json, Replica, ReplicaStatus, StoredPool

pools = table_of("pools", StoredPool)

replicas = table_of(
    "replicas",
    ConfiguredReplica,
    Column("model", ForeignKey(pools.c.id), nullable=False),
    UniqueConstraint("model", "number"),
    noun="replica",
)


async def locked_pool(tx: Transaction, model: str) -> StoredPool | None:
    """Lock and return a model's pool. Its replicas come, go and change state only under this lock."""
    await tx.update(pools, pools.c.id == model, id=model)
    return await tx.first(pools, StoredPool, pools.c.id == model)


async def all_pools(tx: Transaction) -> list[StoredPool]:
    return await tx.all(pools, StoredPool)


async def get_replica(tx: Transaction, replica_id: str) -> Replica:
    return await tx.get(replicas, Replica, replica_id)


async def list_replicas(tx: Transaction, page: PageRequest) -> Page[Replica]:
    return await tx.page(replicas, Replica, page)


async def all_replicas(tx: Transaction) -> list[Replica]:
    return await tx.all(replicas, Replica)


async def configured_replicas(tx: Transaction, model: str | None = None) -> list[ConfiguredReplica]:
    return await tx.all(replicas, ConfiguredReplica, *matching(replicas, model=model))


async def change(tx: Transaction, replica_id: str, **values: object) -> None:
    await tx.update(replicas, replicas.c.id == replica_id, **values)


async def note_status(
    tx: Transaction, seen: ConfiguredReplica, status: ReplicaStatus, info: Json | None
) -> None:
    """Store a replica's status, unless it has been restarted or told to stop since it was `seen`."""
    is_as_seen = replicas.c.stopping_since.is_not_distinct_from(seen.stopping_since)
    await tx.update(replicas, replicas.c.id == seen.id, is_as_seen, status=status, info=info)


async def delete(tx: Transaction, replica_id: str) -> None:
    await tx.delete(replicas, replicas.c.id == replica_id)
