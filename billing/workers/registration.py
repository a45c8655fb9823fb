"""A worker's row in the registry, which it gets only while every other worker shares its admission store.

Two stores would each let a tenant spend all of its credit. The row expires and is not a lock, which a pooler
or a failover would drop while its worker still serves.
"""

import socket
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from pathlib import Path

import structlog

from saltgate.billing.core.store import registry
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.registry import RegisteredWorker
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.spool import has_died_with_nothing_spooled

RENEW_SECONDS = 2

_IN_MEMORY = "memory:"
_SHORTEST_TERM = timedelta(seconds=15)
# After an outage of the database every registration looks expired, until its worker has had time to renew it.
_TIME_TO_RENEW = timedelta(seconds=5)

_log = structlog.get_logger()


class WorkerRegistration:
    """Registers one worker and renews its row.

    `identify` gives an id for each shard of a shared store, which is empty while that is out of reach. The
    worker may serve for `outage_grace` without the database.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        spool_folder: Path,
        identify: Callable[[], list[str]] | None,
        outage_grace: timedelta,
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._spool_folder = spool_folder
        self._identify = identify
        self._is_shared = identify is not None
        self._term = max(_SHORTEST_TERM, outage_grace + _TIME_TO_RENEW)
        self._renewed_at = 0.0
        self._waiting_since: datetime | None = None

    @property
    def is_waiting(self) -> bool:
        return self._waiting_since is not None

    @property
    def unrenewed_seconds(self) -> float:
        return time.monotonic() - self._renewed_at

    @property
    def has_lapsed(self) -> bool:
        """Whether another server may have taken over. Workers that share a Redis learn that from it."""
        return not self._is_shared and self.unrenewed_seconds > self._term.total_seconds()

    async def register(self, dead: Collection[str], old: Collection[str]) -> bool:
        """Register, or return false while another store is in use.

        The `dead` have nothing spooled. The `old` are of release 0.1.0, and are known to be running.
        """
        waiting_since, self._waiting_since = self._waiting_since, None  # a failure starts the wait anew
        began, store_id = time.monotonic(), self._store_id()
        async with self._database.write() as tx:
            everyone = {one.id: one for one in await registry.read_locked(tx)}
            # Once registered, it differs only from workers that have yet to see that Redis was emptied.
            is_new = self._worker_id not in everyone
            conflicts = [one for one in everyone.values() if is_new and not self._shares(one, store_id)]
            has_waited = tx.now - (waiting_since or tx.now) >= _TIME_TO_RENEW
            gone = {
                one.id for one in conflicts if _is_dead(one, dead) or (has_waited and _expired(one, tx.now))
            }.difference(old)
            await registry.deregister(tx, gone)
            if not (conflicts := [one for one in conflicts if one.id not in gone]):
                await registry.register(tx, self._row(store_id, tx.now))
        if conflicts:
            self._waiting_since = waiting_since or tx.now
            if not waiting_since:
                self._log_conflict(conflicts[0])
            return False
        self._renewed_at = began
        return True

    async def renew(self) -> bool:
        """Extend the registration, or return false if this worker has been deregistered."""
        began, store_id = time.monotonic(), self._store_id()
        async with self._database.write() as tx:
            is_registered = await registry.renew(tx, self._row(store_id, tx.now))
        if is_registered:
            self._renewed_at = began
        return is_registered

    def _store_id(self) -> str:
        return ",".join(self._identify()) if self._identify else _IN_MEMORY + self._worker_id

    def _shares(self, other: RegisteredWorker, store_id: str) -> bool:
        """One shard in common is enough, since others may be out of reach or just emptied."""
        ours, theirs = store_id.split(","), (other.store_id or "").split(",")
        return len(ours) == len(theirs) and any(set(ours).intersection(theirs))

    def _row(self, store_id: str, now: datetime) -> RegisteredWorker:
        return RegisteredWorker(
            self._worker_id, store_id, socket.gethostname(), str(self._spool_folder), now + self._term
        )

    def _log_conflict(self, other: RegisteredWorker) -> None:
        if other.store_id is None:
            _log.error(
                "not serving: a server of release 0.1.0 uses this database, so credit could be spent twice. "
                "This one takes over when all of those have stopped",
                worker=other.id,
            )
            return
        if other.store_id.startswith(_IN_MEMORY):
            place = "its memory"
        elif self._is_shared and other.store_id.count(",") != self._store_id().count(","):
            place = "Redis with another number of shards"
        else:
            place = "another Redis" if self._is_shared else "Redis"
        _log.error(
            f"not serving: another server uses this database and keeps its limits in {place}, so credit "
            "could be spent twice. This one takes over when that one stops; to run both, give them one "
            "--redis-url",
            host=other.host,
            worker=other.id,
        )


async def shards_in_use(tx: Transaction) -> dict[str, list[str]]:
    """The ids of the shards that each registered worker reaches. One that has stopped renewing has none."""
    lately = tx.now + _SHORTEST_TERM - _TIME_TO_RENEW - timedelta(seconds=RENEW_SECONDS)
    return {
        one.id: one.store_id.split(",") if one.store_id and not _expired(one, lately) else []
        for one in await tx.all(registry.workers, RegisteredWorker)
    }


def _is_dead(other: RegisteredWorker, known_dead: Collection[str]) -> bool:
    folder = other.spool_folder
    return other.id in known_dead or bool(folder and has_died_with_nothing_spooled(Path(folder), other.id))


def _expired(other: RegisteredWorker, now: datetime) -> bool:
    return other.expires_at is None or other.expires_at <= now
