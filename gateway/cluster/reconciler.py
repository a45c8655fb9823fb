"""Brings Ray into line with the database's replicas, and writes back how they are.

Every gateway runs one, and none leads. It is a process of its own, because Ray ends a program that loses its
head node, and serving must go on. It reads its config from standard input, and lives until that closes.
"""

import asyncio
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import msgspec
import structlog
from msgspec.structs import replace

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import pool_key
from saltgate.billing.pools import repository, rollout
from saltgate.billing.pools.schemas import ConfiguredReplica
from saltgate.gateway.cluster.actor import Assignment, ReplicaReport
from saltgate.gateway.cluster.ray_client import RayClient
from saltgate.gateway.cluster.reconciler_process import ReconcilerConfig
from saltgate.gateway.cluster.settings import ReplicaSettings, actor_name
from saltgate.gateway.telemetry.logs import configure_logging

_ROUND_SECONDS = 0.5
_STATEMENT_SECONDS = 30
_PLACING_SECONDS = 15  # an actor that has room answers well within this

_log = structlog.get_logger()


class Reconciler:
    def __init__(self, database: Database, cluster: RayClient, drain_seconds: int) -> None:
        self._database = database
        self._ray = cluster
        self._patience = timedelta(seconds=drain_seconds)
        self._waiting_since: dict[str, float] = {}

    async def run(self) -> None:
        while True:
            with suppress(StoreError):
                await self._tend()
            await asyncio.sleep(_ROUND_SECONDS)

    async def _tend(self) -> None:
        running = self._ray.names()  # first, or one that another reconciler has just started would look stray
        async with self._database.snapshot() as tx:
            pools = await repository.all_pools(tx)
            listed = await repository.configured_replicas(tx)
        listed.sort(key=lambda one: one.number)  # so that each model gets one, if there is not room for all
        replicas = {actor_name(one): one for one in listed}
        deferred = rollout.deferred_prefill_replicas(listed)
        wanted = [name for name, one in replicas.items() if one.id not in deferred]
        for name in running.difference(wanted):
            self._ray.kill(name)
        for name in wanted:
            if name not in running and not replicas[name].stopping_since:
                await self._start(name, replicas[name])
        for name, report in self._ray.reports(wanted).items():
            await self._note(replicas[name], report)
        for name, replica in replicas.items():
            if rollout.has_drained(replica, tx.now, self._patience):
                await self._stop(name, replica)
        without_room = self._without_room(replicas)
        for pool in pools:
            if rollout.due_for_restart(pool, [one for one in listed if one.model == pool.id], without_room):
                async with self._database.write() as tx:
                    await rollout.begin_restarts(tx, pool.id, without_room)

    def _without_room(self, replicas: dict[str, ConfiguredReplica]) -> set[str]:
        """The ids of the replicas that have waited so long that Ray must lack room for them."""
        now = time.monotonic()
        waiting = [name for name, one in replicas.items() if one.status.phase == "waiting"]
        self._waiting_since = {name: self._waiting_since.get(name, now) for name in waiting}
        return {replicas[name].id for name in waiting if now - self._waiting_since[name] > _PLACING_SECONDS}

    async def _start(self, name: str, replica: ConfiguredReplica) -> None:
        settings = ReplicaSettings.from_json(replica.settings)
        if demand := self._ray.demand(settings.engine):
            async with self._database.poll() as tx:
                key = settings.key_from(await pool_key(tx, replica.model))
            self._ray.start(name, Assignment(replica.id, settings, key), demand)
        else:
            await self._note(replica, None)

    async def _note(self, replica: ConfiguredReplica, report: ReplicaReport | None) -> None:
        """Stores a replica's status. Without a report its address stands, as only Ray may be down."""
        status = (
            report.status if report else replace(replica.status, phase="waiting", detail=self._want(replica))
        )
        info = msgspec.to_builtins(report.info) if report and report.info else replica.info
        if (status, info) == (replica.status, replica.info):
            return
        if (status.phase, status.detail) != (replica.status.phase, replica.status.detail):
            log = _log.error if status.phase == "failed" else _log.info
            log(f"replica {status.phase}", id=replica.id, model=replica.model, detail=status.detail)
        async with self._database.write() as tx:
            await repository.note_status(tx, replica, status, info)

    def _want(self, replica: ConfiguredReplica) -> str:
        demand = self._ray.demand(config := ReplicaSettings.from_json(replica.settings).engine) or {}
        free = (f"{count:g} free {name[4:-1].upper()}s" for name, count in demand.items() if count)
        want, stages = f"for a Ray node with {' and '.join(free) or 'CPUs'}", config.pipeline_parallel_size
        return want if stages == 1 else f"{want} for each of {stages} stages"

    async def _stop(self, name: str, replica: ConfiguredReplica) -> None:
        if replica.status.phase != "waiting":
            self._ray.stop(name, delete_cache=replica.state == "leaving")
        self._ray.kill(name)
        async with self._database.write() as tx:
            await rollout.note_stopped(tx, replica)


def main() -> None:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=ReconcilerConfig)
    configure_logging(config.log_format)
    # A thread of gRPC's may fail when the head goes away. That is one line in the log, and not a stack.
    threading.excepthook = lambda failed: _log.warning("a thread of Ray's ended", cause=str(failed.exc_value))
    threading.Thread(target=_exit_with_gateway, daemon=True).start()
    try:
        cluster = RayClient(config.ray_address, config.installation_id)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's own handler prints a stack
        database = Database(config.database_url, statement_seconds=_STATEMENT_SECONDS)
        asyncio.run(Reconciler(database, cluster, config.drain_seconds).run())
    except Exception as error:  # noqa: BLE001  (Ray, its client and gRPC each have their own)
        _log.error("cannot use Ray", address=config.ray_address, cause=f"{type(error).__name__}: {error}")
        if isinstance(error, ConnectionAbortedError):  # the head's server for a ray:// client died at birth
            os._exit(os.EX_TEMPFAIL)
    os._exit(1)  # Ray's own exit waits for the cluster


def _exit_with_gateway() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
