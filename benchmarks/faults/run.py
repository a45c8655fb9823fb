"""Strikes with one fault after another, spread evenly over the traffic."""

import asyncio
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from threading import Event

import uvloop

from benchmarks.faults.installation import Installation
from benchmarks.faults.kinds import Fault, faults_of
from benchmarks.faults.seen import Seen
from benchmarks.faults.traffic import Load, send_traffic
from harness.programs import wait_for

_QUIET_SECONDS = 0.5
_RECOVERY_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    """`requests` counts replies that finish. `only` names kinds of fault, which then take turns."""

    requests: int
    faults: int
    load: Load
    seconds: float = 1500
    only: Sequence[str] = ()


@dataclass
class Run:
    """Setting `told_to_stop` ends it once the present fault is over."""

    site: Installation
    plan: Plan
    told_to_stop: Event = field(default_factory=Event)
    gaps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By kind, for each fault: the longest that a shard which it struck went without a reply."""
    seconds: float = 0

    def drive(self) -> None:
        with (self.site.folder / "replies.csv").open("w") as replies:
            self.seen, self._began = Seen(replies, self.site.redis.shards), time.monotonic()
            self._wait_until_recovered()
            uvloop.run(self._drive())
        self.seconds = time.monotonic() - self._began

    @property
    def fault_count(self) -> int:
        return sum(map(len, self.gaps.values()))

    @property
    def is_complete(self) -> bool:
        return self.seen.finished >= self.plan.requests and self.fault_count == self.plan.faults

    async def _drive(self) -> None:
        stop = Event()
        async with asyncio.TaskGroup() as tasks:
            traffic = tasks.create_task(send_traffic(self.site, self.seen, self.plan.load, stop))
            traffic.add_done_callback(lambda _: self.told_to_stop.set())
            try:
                await asyncio.to_thread(self._strike_in_turn)
            except Exception as error:  # noqa: BLE001 - the checks still run
                traceback.print_exc()
                self.seen.note_problem(f"the run broke off during {self.seen.phase}: {error!r}")
            stop.set()

    def _strike_in_turn(self) -> None:
        faults, step = faults_of(self.site, self.seen), self.plan.requests / (self.plan.faults + 1)
        turns = (
            cycle([getattr(faults, name) for name in self.plan.only]) if self.plan.only else faults.in_turn()
        )
        for number, fault in enumerate(islice(turns, self.plan.faults), 1):
            if not self._goes_on_to(number * step):
                return
            self.seen.wait_until_at_limit(self.site.prepaid)
            self._strike(fault)
        self.seen.wait_until_at_limit(self.site.prepaid)
        self._goes_on_to(self.plan.requests)

    def _goes_on_to(self, finished: float) -> bool:
        while not self.told_to_stop.is_set() and time.monotonic() - self._began < self.plan.seconds:
            if self.seen.finished >= finished:
                return True
            time.sleep(0.05)
        return False

    def _strike(self, fault: Fault) -> None:
        seen, name, began = self.seen, fault.__name__.replace("_", " "), time.monotonic()
        seen.phase = f"fault {self.fault_count + 1} ({name})"
        for shard in seen.shards:
            shard.longest_gap = 0
        fault()
        self.site.redis.repair()
        self._wait_until_recovered()
        struck = [shard for shard in seen.shards if shard.is_exposed]
        recovered = time.monotonic()
        wait_for(lambda: all(shard.served_at > recovered for shard in struck))
        self.gaps[name].append(gap := max(shard.longest_gap for shard in struck or seen.shards))
        for shard in seen.shards:
            shard.spare()
        print(
            f"{recovered - self._began:5.0f} s {seen.finished:9,} finished. {seen.phase.capitalize()} took "
            f"{recovered - began:.1f} s, with a gap of {gap:.1f} s. Problems: {seen.problem_count}",
            flush=True,
        )
        seen.phase = f"the time after {seen.phase}"

    def _wait_until_recovered(self) -> None:
        """Healthy twice, with no error between, because a worker takes a moment to notice a fault."""

        def has_stayed_healthy() -> bool:
            if not self.site.is_healthy():
                return False
            since = time.monotonic()
            time.sleep(_QUIET_SECONDS)
            return (
                all(one.failed_at < since for one in self.seen.shards if one.is_exposed)
                and self.site.is_healthy()
            )

        wait_for(has_stayed_healthy, _RECOVERY_SECONDS)
