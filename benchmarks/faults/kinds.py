"""The kinds of fault. Each first says which shards it may give errors, and no other may get one."""

import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import chain, cycle

import psutil

from benchmarks.faults.installation import Installation
from benchmarks.faults.seen import Seen
from benchmarks.faults.topologies import Cluster, Replicated
from benchmarks.shifted_clock import advance_clock
from harness.programs import Redis, wait_for
from saltgate.billing.invoices.closing import GRACE
from saltgate.gateway.admission.operations import SILENCE_MS

Fault = Callable[[], None]

_ENGINE = "saltgate.engine.process"
_PATIENCE_SECONDS = 120


class Faults:
    """Those of any installation."""

    def __init__(self, site: Installation, seen: Seen) -> None:
        self._site = site
        self._seen = seen
        self._gateway = site.gateway

    def in_turn(self) -> Iterator[Fault]:
        """Each kind, again and again. Only one month ends, since no lease would outlast the next."""
        quick = [
            self.kill_a_worker,
            self.empty_redis,
            self.stop_postgres,
            self.kill_the_engine,
            self.crash_postgres_and_kill_a_worker,
            self.restart_redis_from_an_old_snapshot,
            self.stop_postgres_and_empty_redis,
            self.kill_both_workers_and_empty_redis,
            self.fail_postgres_over,
        ]
        slow = [self.freeze_redis_until_holds_would_expire, self.freeze_the_engine, self.freeze_a_worker]
        return chain(quick, slow, [self.close_the_month], cycle(quick * 3 + slow))

    def kill_a_worker(self) -> None:
        self._expose()
        random.choice(self._gateway.workers()).kill()

    def kill_the_engine(self) -> None:
        self._expose()
        [engine] = self._gateway.children(_ENGINE)
        engine.kill()

    def freeze_a_worker(self) -> None:
        self._freeze_until_replaced(random.choice(self._gateway.workers()))

    def freeze_the_engine(self) -> None:
        self._freeze_until_replaced(*self._gateway.children(_ENGINE))

    def stop_postgres(self) -> None:
        self._without_postgres(lambda: None)

    def crash_postgres_and_kill_a_worker(self) -> None:
        self._without_postgres(self.kill_a_worker, crash=True)

    def stop_postgres_and_empty_redis(self) -> None:
        self._without_postgres(self.empty_redis)

    def fail_postgres_over(self) -> None:
        self._expose()
        site = self._site
        site.postgres.fail_over_to(site.standby)
        site.postgres, site.standby = site.standby, site.postgres

    def close_the_month(self) -> None:
        """Requests run across midnight, and while the workers close the books by themselves."""
        site = self._site
        self._expose()  # to Redis, a jump of the clock is a long silence of the workers
        advance_clock(site.clock_file, site.month_end - timedelta(seconds=2))
        time.sleep(4)
        advance_clock(site.clock_file, site.month_end + GRACE)
        ids = {tenant.id for tenant in site.tenants}
        wait_for(
            lambda: ids <= {one["tenant_id"] for one in self._gateway.listed("/invoices")},
            _PATIENCE_SECONDS,
        )
        site.has_closed_the_month = True

    def empty_redis(self) -> None:
        self._exposed_primary().run("FLUSHALL")

    def restart_redis_from_an_old_snapshot(self) -> None:
        (primary := self._exposed_primary()).run("SAVE")
        self._let_prepaid_tenants_spend()
        primary.stop()
        primary.start()

    def kill_both_workers_and_empty_redis(self) -> None:
        self._expose()
        for worker in self._gateway.workers():
            worker.kill()
        self.empty_redis()

    def freeze_redis_until_holds_would_expire(self) -> None:
        self._expose()
        for server in self._site.redis.servers:
            server.process.send_signal(signal.SIGSTOP)
        time.sleep(SILENCE_MS / 1000 + 2)
        for server in self._site.redis.servers:
            server.process.send_signal(signal.SIGCONT)

    def _expose(self, shards: Iterable[int] | None = None) -> None:
        for shard in range(self._site.redis.shards) if shards is None else shards:
            self._seen.shards[shard].expose()

    def _exposed_primary(self) -> Redis:
        primary, shards = self._site.redis.any_primary()
        self._expose(shards)
        return primary

    def _let_prepaid_tenants_spend(self) -> None:
        """Until each has spent a top-up, which it could spend again if Redis were believed to be whole."""
        self._seen.wait_until_at_limit(self._site.prepaid)

    def _without_postgres(self, meanwhile: Fault, *, crash: bool = False) -> None:
        self._expose()
        self._site.postgres.stop(crash=crash)
        time.sleep(1)
        meanwhile()
        time.sleep(0.5)
        self._site.postgres.start()

    def _freeze_until_replaced(self, process: psutil.Process) -> None:
        self._expose()
        process.suspend()
        wait_for(lambda: not process.is_running(), _PATIENCE_SECONDS)


class FailoverFaults(Faults):
    """With replicas, every other fault is one of these."""

    def __init__(self, site: Installation, seen: Seen, redis: Replicated) -> None:
        super().__init__(site, seen)
        self._redis = redis

    def in_turn(self) -> Iterator[Fault]:
        return chain.from_iterable(zip(cycle(self._own_kinds()), super().in_turn()))

    def kill_a_primary(self) -> None:
        self._kill(self._exposed_primary())

    def kill_a_primary_whose_replica_lags(self) -> None:
        self._kill(self._primary_with_unreplicated_writes())

    def fail_over_to_a_replica_that_lags(self) -> None:
        """The old primary takes writes for a while longer."""
        self._redis.fail_over(primary := self._primary_with_unreplicated_writes())
        time.sleep(1.5)
        self._redis.group.resume_replicating(primary)

    def freeze_a_primary_until_it_is_replaced(self) -> None:
        """It wakes to commands that it takes for its own."""
        [replica] = self._redis.group.replicas_of(primary := self._exposed_primary())
        primary.process.send_signal(signal.SIGSTOP)
        try:
            self._wait_until_promoted(replica)
        finally:
            primary.process.send_signal(signal.SIGCONT)

    def _own_kinds(self) -> list[Fault]:
        return [
            self.kill_a_primary_whose_replica_lags,
            self.fail_over_to_a_replica_that_lags,
            self.kill_a_primary,
            self.freeze_a_primary_until_it_is_replaced,
        ]

    def _primary_with_unreplicated_writes(self) -> Redis:
        self._redis.group.stop_replicating(primary := self._exposed_primary())
        self._let_prepaid_tenants_spend()
        return primary

    def _kill(self, primary: Redis) -> None:
        [replica] = self._redis.group.replicas_of(primary)
        primary.stop()
        self._wait_until_promoted(replica)

    def _wait_until_promoted(self, replica: Redis) -> None:
        wait_for(lambda: self._redis.has_promoted(replica))


class ClusterFaults(FailoverFaults):
    _redis: Cluster

    def move_slots(self) -> None:
        """Two primaries trade a shard each, with a pause at each step. It may give nobody an error."""
        cluster = self._redis
        primary, shards = cluster.any_primary()
        leaving = random.choice(shards)
        coming = random.choice([shard for shard in range(cluster.shards) if shard not in shards])
        for shard, target in (leaving, cluster.primary_of(coming)), (coming, primary):
            for _ in cluster.group.moving_slot(cluster.slot_of(shard), target):
                time.sleep(0.1)
            cluster.repair()

    def _own_kinds(self) -> list[Fault]:
        return [self.move_slots, *super()._own_kinds()]


def faults_of(site: Installation, seen: Seen) -> Faults:
    if isinstance(site.redis, Replicated):
        return (ClusterFaults if isinstance(site.redis, Cluster) else FailoverFaults)(site, seen, site.redis)
    return Faults(site, seen)
