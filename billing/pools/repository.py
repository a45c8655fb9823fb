from billing.pools.schemas import ConfiguredReplica, Json, Pool, Replica, Status
from billing.pools.tables import pools, replicas
from billing.store.transaction import Page, PageRequest, Transaction, matching


async def locked_pool(tx: Transaction, model: str) -> Pool | None:
    """Its replicas come, go and change their state only under this lock."""
    await tx.connection.execute(pools.update().where(pools.c.id == model).values(id=model))
    return next(iter(await tx.all(pools, Pool, pools.c.id == model)), None)


async def all_pools(tx: Transaction) -> list[Pool]:
    return await tx.all(pools, Pool)


async def get_replica(tx: Transaction, replica_id: str) -> Replica:
    return await tx.get(replicas, Replica, replica_id)


async def list_replicas(tx: Transaction, page: PageRequest) -> Page[Replica]:
    return await tx.page(replicas, Replica, page)


async def all_replicas(tx: Transaction) -> list[Replica]:
    return await tx.all(replicas, Replica)


async def configured_replicas(tx: Transaction, model: str | None = None) -> list[ConfiguredReplica]:
    return await tx.all(replicas, ConfiguredReplica, *matching(replicas, model=model))


async def change(tx: Transaction, replica_id: str, **values: object) -> None:
    await tx.connection.execute(replicas.update().where(replicas.c.id == replica_id).values(values))


async def note_status(tx: Transaction, seen: ConfiguredReplica, status: Status, info: Json | None) -> None:
    """Unless it has been restarted or told to stop since it was `seen`."""
    is_as_seen = replicas.c.stopping_since.is_not_distinct_from(seen.stopping_since)
    await tx.connection.execute(
        replicas.update().where(replicas.c.id == seen.id, is_as_seen).values(status=status, info=info)
    )


async def delete(tx: Transaction, replica_id: str) -> None:
    await tx.connection.execute(replicas.delete().where(replicas.c.id == replica_id))
