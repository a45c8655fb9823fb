"""When replicas stop: to leave, or one at a time to take on their pool's new settings."""

from datetime import datetime, timedelta

from billing.pools import repository
from billing.pools.schemas import ConfiguredReplica, Pool, Status
from billing.store.transaction import Transaction

_NOTICE = timedelta(seconds=2)  # for every gateway to hear that a replica takes no more requests


def due_for_restart(pool: Pool, replicas: list[ConfiguredReplica]) -> list[ConfiguredReplica]:
    """Settings that do not work stop at the first replica, and those that mend them wait for nothing."""
    outdated = [one for one in replicas if one.settings != pool.settings and not one.stopping_since]
    idle = [one for one in outdated if one.status.phase != "ready"]
    is_settled = all(
        not one.stopping_since and (one.settings != pool.settings or one.status.phase == "ready")
        for one in replicas
    )
    return idle or (outdated[:1] if is_settled else [])


def has_drained(replica: ConfiguredReplica, now: datetime, patience: timedelta) -> bool:
    if not replica.stopping_since:
        return False
    return now - replica.stopping_since >= (_NOTICE + patience if replica.status.requests else _NOTICE)


async def begin_restarts(tx: Transaction, model: str) -> None:
    pool = await repository.locked_pool(tx, model)
    for replica in due_for_restart(pool, await repository.configured_replicas(tx, model)) if pool else ():
        await repository.change(tx, replica.id, stopping_since=tx.now)


async def note_stopped(tx: Transaction, seen: ConfiguredReplica) -> None:
    """Unless another keeper was quicker, or the operator has removed it since it was `seen`."""
    pool = await repository.locked_pool(tx, seen.model)
    current = {(one.id, one.state, one.stopping_since) for one in await repository.all_replicas(tx)}
    if not (pool and (seen.id, seen.state, seen.stopping_since) in current):
        return
    if seen.state == "leaving":
        await repository.delete(tx, seen.id)
    else:
        await repository.change(tx, seen.id, settings=pool.settings, status=Status(), stopping_since=None)
