"""What operators ask of a pool. The gateways' reconcilers bring Ray into line with it."""

from itertools import count

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.pools import repository
from saltgate.billing.pools.repository import pools, replicas
from saltgate.billing.pools.schemas import (
    MOST_REPLICAS,
    NewReplica,
    Replica,
    ReplicaRole,
    ReplicaStatus,
    StoredPool,
)


async def configure_pool(tx: Transaction, wanted: StoredPool) -> StoredPool | None:
    """Store a starting gateway's settings and counts for a pool, and return the pool as it was.

    A count applies only when it is new, so that a restart does not undo what the operator has done since. But
    a pool that was emptied starts afresh, and one without decode replicas gets those back.
    """
    await next_revision(tx)  # for its lock, as there may be no row yet
    before = await repository.locked_pool(tx, wanted.id)
    await (tx.save if before else tx.add)(pools, wanted)
    everyone = await _staying(tx, wanted.id)
    for role, number in wanted.counts.items():
        staying = [one for one in everyone if one.role == role]
        are_left = everyone if role == "prefill" else staying
        if before and before.counts.get(role) == number and are_left:
            continue
        for _ in range(number - len(staying)):
            await _add(tx, wanted, role)
        staying.sort(key=lambda one: (one.state != "serving", one.status.phase != "ready", one.number))
        for replica in staying[number:]:
            await _leave(tx, replica)
    return before


async def add_replica(tx: Transaction, new: NewReplica) -> Replica:
    if not (new.model.isprintable() and (pool := await repository.locked_pool(tx, new.model))):
        known = ", ".join(sorted(one.id for one in await repository.all_pools(tx))) or "none"
        message = f"No gateway has served {new.model!r} with --ray-address. Models with replicas: {known}."
        raise InvalidInputError(message, param="model")
    return await repository.get_replica(tx, await _add(tx, pool, new.role))


async def drain_replica(tx: Transaction, replica_id: str, *, force: bool = False) -> Replica:
    replica = await _staying_replica(tx, replica_id)
    if not force:
        await _check_others_serve(tx, replica)
    await repository.change(tx, replica_id, state="draining")
    await audit(tx, "replica.drain", None, replica_id)
    return await repository.get_replica(tx, replica_id)


async def resume_replica(tx: Transaction, replica_id: str) -> Replica:
    await _staying_replica(tx, replica_id)
    await repository.change(tx, replica_id, state="serving")
    await audit(tx, "replica.resume", None, replica_id)
    return await repository.get_replica(tx, replica_id)


async def remove_replica(tx: Transaction, replica_id: str, *, force: bool = False) -> Replica:
    if (replica := await _locked_replica(tx, replica_id)).state != "leaving":
        if not force:
            await _check_others_serve(tx, replica)
        await _leave(tx, replica)
    return await repository.get_replica(tx, replica_id)


async def _add(tx: Transaction, pool: StoredPool, role: ReplicaRole) -> str:
    taken = {one.number for one in await repository.configured_replicas(tx, pool.id)}
    if len(taken) >= 2 * MOST_REPLICAS:
        raise ConflictError(f"{pool.id} has {len(taken):,} replicas, and can have no more.")
    number = next(one for one in count() if one not in taken)
    replica = Replica(new_id("rep", tx.now), pool.id, number, role, "serving", ReplicaStatus(), None, tx.now)
    await tx.add(replicas, replica, settings=pool.settings, info=None)
    await audit(tx, "replica.add", None, replica.id, NewReplica(pool.id, role))
    return replica.id


async def _leave(tx: Transaction, replica: Replica) -> None:
    await repository.change(tx, replica.id, state="leaving", stopping_since=replica.stopping_since or tx.now)
    await audit(tx, "replica.remove", None, replica.id)


async def _staying(tx: Transaction, model: str) -> list[Replica]:
    return [one for one in await repository.configured_replicas(tx, model) if one.state != "leaving"]


async def _locked_replica(tx: Transaction, replica_id: str) -> Replica:
    await repository.locked_pool(tx, (await repository.get_replica(tx, replica_id)).model)
    return await repository.get_replica(tx, replica_id)


async def _staying_replica(tx: Transaction, replica_id: str) -> Replica:
    if (replica := await _locked_replica(tx, replica_id)).state == "leaving":
        raise ConflictError("This replica is being removed; add another instead.")
    return replica


async def _check_others_serve(tx: Transaction, replica: Replica) -> None:
    working = {
        one.id
        for one in await _staying(tx, replica.model)
        if one.role == "decode" and one.takes_requests and one.status.phase == "ready"
    }
    if working == {replica.id}:
        raise ConflictError(
            f"No other replica of {replica.model} is ready, so its requests would be refused. "
            "Add one first, or use force."
        )
