"""When replicas start, and when they stop: to leave, or one at a time to take on new settings."""

from collections.abc import Container
from datetime import datetime, timedelta

from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.pools import repository
from saltgate.billing.pools.schemas import ConfiguredReplica, ReplicaStatus, StoredPool

_NOTICE = timedelta(seconds=2)  # for every gateway to hear that a replica takes no more requests


def deferred_prefill_replicas(replicas: list[ConfiguredReplica]) -> set[str]:
    """The ids of prefill replicas that are not to ask for room yet, as a decode replica may need it."""
    decoders = [one for one in replicas if one.role == "decode" and one.state != "leaving"]
    needy = {one.model for one in decoders if one.status.phase == "waiting" or one.stopping_since}
    return {
        one.id for one in replicas if one.role == "prefill" and one.model in needy and not one.status.port
    }


def due_for_restart(
    pool: StoredPool, replicas: list[ConfiguredReplica], without_room: Container[str]
) -> list[ConfiguredReplica]:
    """The replicas to restart with the pool's new settings: all that are not ready, or else one at a time.

    So settings that do not work stop at the first replica, and those that mend them wait for nothing.
    Replicas `without_room` may need what the outdated ones take up, so they hold nothing back, unless one has
    given up its node for settings that are not known to work.
    """
    outdated = [one for one in replicas if one.settings != pool.settings and not one.stopping_since]
    idle = [one for one in outdated if one.status.phase != "ready"]
    current = [one for one in replicas if one.settings == pool.settings]
    unready = [one for one in current if one.status.phase != "ready"]
    may_make_room = len(unready) < len(current) or not any(one.status.host for one in unready)
    is_settled = not any(one.stopping_since for one in replicas) and all(
        may_make_room and one.id in without_room for one in unready
    )
    return idle or (outdated[:1] if is_settled else [])


def has_drained(replica: ConfiguredReplica, now: datetime, patience: timedelta) -> bool:
    if not replica.stopping_since:
        return False
    return now - replica.stopping_since >= (_NOTICE + patience if replica.status.requests else _NOTICE)


async def begin_restarts(tx: Transaction, model: str, without_room: Container[str] = ()) -> None:
    pool = await repository.locked_pool(tx, model)
    replicas = await repository.configured_replicas(tx, model)
    for replica in due_for_restart(pool, replicas, without_room) if pool else ():
        await repository.change(tx, replica.id, stopping_since=tx.now)


async def note_stopped(tx: Transaction, seen: ConfiguredReplica) -> None:
    """Delete or reset a replica that has stopped, unless its row has changed since it was `seen`."""
    pool = await repository.locked_pool(tx, seen.model)
    current = {(one.id, one.state, one.stopping_since) for one in await repository.all_replicas(tx)}
    if not (pool and (seen.id, seen.state, seen.stopping_since) in current):
        return
    if seen.state == "leaving":
        await repository.delete(tx, seen.id)
    else:
        afresh = {"status": ReplicaStatus(host=seen.status.host), "info": None, "stopping_since": None}
        await repository.change(tx, seen.id, settings=pool.settings, **afresh)
