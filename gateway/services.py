import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

import structlog

from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.billing.activity.status import WorkerHealth
from saltgate.billing.alert_rules.schemas import WebhookSetup
from saltgate.billing.core.clock import Clock, system_clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.recorder import UsageRecorder
from saltgate.billing.metering.spool import Spool, spool_folder
from saltgate.billing.metering.transcripts import TranscriptRecorder
from saltgate.billing.metering.upkeep import RecordUpkeep
from saltgate.billing.operations.sweep import sweep
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.jobs import BillingJobs
from saltgate.gateway.admission.membership import Membership
from saltgate.gateway.admission.service import Limiter
from saltgate.gateway.admission.shards import Shards
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.backends.pool.discovery import ReplicaDiscovery
from saltgate.gateway.backends.routing.directory import open_directory
from saltgate.gateway.backends.routing.index import PrefixIndex
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.fairness.queues import THREADS, WorkQueues
from saltgate.gateway.inference.admit import Admission
from saltgate.gateway.inference.idempotency import Idempotency
from saltgate.gateway.inference.pipeline import Pipeline
from saltgate.gateway.inference.settle import Settlement
from saltgate.gateway.jobs import start_all, stop_all
from saltgate.gateway.leases.service import Leasing
from saltgate.gateway.leases.store import LeaseStore
from saltgate.gateway.models.editor import ModelEditor
from saltgate.gateway.models.live import LiveModels
from saltgate.gateway.models.readiness import ModelReadiness
from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.models.reporting import HealthReporter
from saltgate.gateway.models.watchdog import MemberWatchdog
from saltgate.gateway.status.broadcast import Broadcast
from saltgate.gateway.status.service import Status
from saltgate.gateway.telemetry import metrics
from saltgate.gateway.telemetry.observation import Observer
from saltgate.gateway.telemetry.tracing import Tracing

_STATEMENT_SECONDS = 30
_START_SECONDS = 5
_LEAVE_SECONDS = 3
_SWEEP_SECONDS = 60
_GAUGE_SECONDS = 0.5
_ROUTING_BLOCK_TOKENS = 16

_log = structlog.get_logger()


class Services:
    """The long-lived parts of one HTTP worker. `engines` are those of the models in its settings, by name.

    Making it touches nothing outside the process, and engines of this host may be added until it is
    `running`.
    """

    def __init__(
        self,
        config: GatewayConfig,
        installation_id: str,
        engines: Mapping[str, Backend],
        clock: Clock = system_clock,
    ) -> None:
        self.config = config
        self.installation_id = installation_id
        self.started_at = clock()
        self.is_draining = False
        self.database = Database(config.database_url, clock, statement_seconds=_STATEMENT_SECONDS)
        self._upkeep = RecordUpkeep(self.database, config.database_url)
        self.catalog = Catalog(self.database, config.admin_key_hash, config.restore_id)
        self._live = LiveModels(config, engines, self.catalog, clock)
        self.models = ModelRegistry(self._live, self.catalog, clock)
        defaults = None if config.ray_address else config.engine_defaults
        self.model_editor = ModelEditor(self.database, self.change, config.cipher, defaults)
        self._readiness = ModelReadiness(self.models)
        self.billing_jobs = BillingJobs(
            self.database,
            self.catalog,
            config.alerts,
            config.stripe,
            config.mail,
            WebhookSetup(config.cipher, config.allowed_private_networks),
        )
        self.replicas = ReplicaDiscovery(self.database, engines)

        folder = spool_folder(config.data_dir, installation_id)
        # Redis keeps the larger of two totals, so a restored database needs a fresh place in it.
        place = installation_id + config.restore_id
        self.worker_id = new_id("wrk", clock())
        self._spool = Spool(folder, self.worker_id)
        self._shards = Shards(config.redis_url, place, self.worker_id, clock)
        self._membership = Membership(self._shards, self.catalog, folder, config.database_grace_seconds)
        self._limiter = Limiter(self._shards, self.catalog)
        self._recorder = UsageRecorder(self.database, self._spool, self._limiter.note_posted)
        self._tracing = Tracing(config.otlp_endpoint)
        self.tally = ActivityRecorder(self.database, self.worker_id)
        self._observer = Observer(self._tracing.tracer, self.tally)
        self.leasing = Leasing(
            LeaseStore(self._shards, self.catalog, clock), self._live, self.catalog, config
        )
        self.queues = WorkQueues()
        self.exports: Counter[str | None] = Counter()  # that are running, by the tenant that asked
        self._transcripts = TranscriptRecorder(self.database)
        self.settlement = Settlement(
            self._recorder, self._transcripts, self.catalog, config.database_grace_seconds, clock
        )
        self._directory = open_directory(config.redis_url, installation_id, "")
        self.inference = Pipeline(
            self.models,
            PrefixIndex(self._directory, _ROUTING_BLOCK_TOKENS),
            Idempotency(self._limiter, self.catalog, self.database),
            Admission(
                self.models, self.catalog, self._limiter, self.leasing, self.settlement.can_bill, clock
            ),
            self.settlement,
            self._observer,
        )
        broadcast = partial(Broadcast, config.redis_url, place, self.worker_id)
        self.status = Status(self.inference, self.database, self._own_health, broadcast)
        self._jobs: list[asyncio.Task[None]] = []
        self._closing: asyncio.Task[None] | None = None

    @property
    def is_ready(self) -> bool:
        can_admit = not self.is_draining and self.settlement.can_bill() and self.checks_limits
        return can_admit and self._readiness.can_serve

    @property
    def checks_limits(self) -> bool:
        """In any shard. If all had to be open, a load balancer would make one shard's fault everyone's."""
        return self._shards.is_any_open

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        self._spool.create()
        await self._live.open()
        self._jobs = start_all(
            [
                self.catalog.follow,
                self._live.follow,
                MemberWatchdog(lambda: self._live.by_name.values()).run,
                HealthReporter(self.models, self.database).run,
                self.replicas.follow,
                self._membership.keep_beating,
                self._membership.keep_tending,
                self._recorder.keep_replaying,
                self.leasing.follow_purges,
                partial(self.models.memory.keep_sweeping, self.catalog.cache_epochs),
                self.tally.keep_saving,
                self._transcripts.keep_saving,
                self._keep_sweeping,
                self._keep_gauges,
                self.status.broadcast.listen,
                *([self._upkeep.keep_partitioning] if self.database.is_postgresql else []),
                *([self._keep_pruning] if self.config.record_days else []),
                *self.billing_jobs.jobs(self._limiter.is_running, self.config.response_gb * 10**9),
            ]
        )
        # If the stores stay out of reach, serve all the same: a 503 is a better answer than none.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._shards.wait_until_all_joined(), _START_SECONDS)
        await self._live.settled()
        try:
            yield
        finally:
            await self.inference.cancel_and_settle()  # all clients have left, so they pay for what was done
            await self.close()

    async def close(self) -> None:
        """Shuts the worker down. Requests that still run fail through our fault, and are settled as that."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await self._closing

    @asynccontextmanager
    async def change(self, actor: str) -> AsyncIterator[Transaction]:
        """A transaction whose changes are in effect on this worker when the block ends."""
        async with self.database.write(actor) as tx:
            yield tx
        with suppress(StoreError):  # the change stands, and its answer may hold the only copy of a secret
            await self.catalog.refresh()
        await self._live.settled()
        await self.replicas.refresh()

    def _own_health(self) -> WorkerHealth:
        return WorkerHealth(
            id=self.worker_id,
            host=socket.gethostname(),
            started_at=self.started_at,
            is_draining=self.is_draining,
            reaches_database=not self.catalog.is_out_of_touch,
            records_usage=self.settlement.can_bill(),
            checks_limits=self.checks_limits,
            closed_shards=self._shards.closed,
            requests=self.inference.running_count,
            spooled_records=self._recorder.spooled_count,
        )

    async def _close(self) -> None:
        await self._live.close()
        await self.inference.cancel_and_settle()
        await self.inference.grammar_trials.close()
        self._observer.flush()
        await stop_all(self._jobs)
        if not self.catalog.is_out_of_touch:
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self.tally.save(), _LEAVE_SECONDS)
            await self._transcripts.close()
        await self.billing_jobs.close()
        await self._recorder.close()
        has_left = False
        if self._recorder.spooled_count:
            _log.warning("records wait in the spool for the next start", records=self._recorder.spooled_count)
        else:
            with suppress(StoreError, TimeoutError):
                has_left = await asyncio.wait_for(self._membership.leave(), _LEAVE_SECONDS)
        self._spool.close(delete=has_left)  # otherwise the next worker here finds it, and tidies up
        self._membership.close()
        await self._shards.close()
        await self._directory.close()
        await self.status.broadcast.close()
        await self.database.close()
        await asyncio.to_thread(self._tracing.close)

    async def _keep_sweeping(self) -> None:
        history = timedelta(days=self.config.cache_history_days)
        while True:
            has_more = False
            with suppress(StoreError):
                async with self.database.write() as tx:
                    has_more = await sweep(tx, history)
            await asyncio.sleep(_SWEEP_SECONDS / 60 if has_more else _SWEEP_SECONDS)

    async def _keep_pruning(self) -> None:
        age = timedelta(days=self.config.record_days or 0)
        await self._shards.has_joined.wait()  # by then the spools of dead workers have been replayed
        await self._upkeep.keep_pruning(age, spool_folder(self.config.data_dir, self.installation_id))

    async def _keep_gauges(self) -> None:
        while True:
            metrics.running_requests.set(self.inference.running_count)
            self._readiness.publish()
            self.status.sample()
            metrics.holds.set(self._shards.hold_count)
            metrics.closed_shards.set(len(self._shards.closed))
            metrics.spooled_records.set(self._recorder.spooled_count)
            metrics.remembered_bytes.set(self.models.memory.size)
            metrics.tasks.set(len(asyncio.all_tasks()))
            await asyncio.sleep(_GAUGE_SECONDS)
