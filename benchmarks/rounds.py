"""Measures the servers in turn, and spends the time on those that a target depends on."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import (
    INT8,
    Contenders,
    is_rival,
    is_saltgate,
)
from benchmarks.servers import Endpoint
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload

_SETTLING_SECONDS = 0.5  # for the previous server's threads to stop spinning
_REPEATED_FROM = 0.75  # of the best rival's speed

Speeds = Mapping[str, Mapping[str, float]]  # by workload and server


class Comparison:
    """Runs the servers in turn, round after round. A peer that is far behind the best sits out."""

    def __init__(
        self,
        contenders: Contenders,
        names: Sequence[str],
        workloads: Mapping[str, Workload],
        scratch: Path,
        measure_bandwidth: Callable[[], float],
        *,
        skip_below: float,
        peers_decode_long: bool,
    ) -> None:
        self.runs: dict[str, dict[str, list[float]]] = {one: defaultdict(list) for one in workloads}
        self.failed: list[str] = []
        self.bandwidths: list[float] = []
        self._contenders, self._names, self._workloads, self._scratch = contenders, names, workloads, scratch
        self._skip_below, self._peers_decode_long = skip_below, peers_decode_long
        self._measure_bandwidth = measure_bandwidth
        self._running: dict[str, tuple[Endpoint, ExitStack]] = {}
        self._seconds: dict[tuple[str, str], float] = {}  # of the last run, by workload and server

    def run(self, rounds: int, deadline: float) -> None:
        """The first round is always whole. Later ones have the workloads that can end by the `deadline`."""
        try:
            for number in range(rounds):
                workloads = self._fitting(deadline - time.monotonic()) if number else list(self._workloads)
                for server in self._names:
                    self._take_turn(server, workloads, number)
                    self._stop_idle(finished=server if number + 1 == rounds else None)
        finally:
            for one in list(self._running):
                self._stop(one)

    def speeds(self) -> Speeds:
        return {
            workload: {server: statistics.median(own) for server, own in runs.items()}
            for workload, runs in self.runs.items()
        }

    def _take_turn(self, server: str, workloads: list[str], number: int) -> None:
        try:
            for workload in workloads:
                if self._is_due(server, workload):
                    self._measure(server, workload, number)
        except (SystemExit, Exception) as error:  # noqa: BLE001 (the others' figures still count)
            self.failed.append(server)
            print(f"{server} failed: {str(error)[-2000:]}", flush=True)

    def _measure(self, server: str, name: str, number: int) -> None:
        endpoint, workload = self._endpoint(server), self._workloads[name]
        seed = 1 + list(WORKLOADS).index(name) + number * len(WORKLOADS)
        time.sleep(_SETTLING_SECONDS)
        began = time.monotonic()
        speed = workload.run(endpoint, self._contenders.model, seed)
        seconds = time.monotonic() - began
        self._seconds[name, server] = seconds
        self.runs[name][server].append(speed)
        print(
            f"round {number + 1}  {name:14}{server:18}{speed:9.1f} tokens a second, in {seconds:.0f} s",
            flush=True,
        )
        if server == INT8 and workload.measures == "stream":
            self.bandwidths.append(self._measure_bandwidth())

    def _is_due(self, server: str, workload: str) -> bool:
        if server in self.failed:
            return False
        if is_saltgate(server):
            return True
        if not is_rival(server):
            return workload == "decode"
        if workload == "long-decode" and not self._peers_decode_long:
            return False
        has_target = self._workloads[workload].target is not None
        if server in self.runs[workload]:
            return has_target and self._share_of_best(server, workload) >= _REPEATED_FROM
        return not has_target or self._share_of_best(server, "prefill") >= self._skip_below

    def _share_of_best(self, server: str, workload: str) -> float:
        peaks = {one: max(own) for one, own in self.runs.get(workload, {}).items() if is_rival(one)}
        return peaks[server] / max(peaks.values()) if server in peaks else 1

    def _fitting(self, seconds: float) -> list[str]:
        """As many of the workloads as fit in so many seconds, the shortest first."""
        costs = {
            workload: sum(self._seconds[workload, one] for one in runs if self._is_due(one, workload))
            for workload, runs in self.runs.items()
        }
        fitting = []
        for workload in sorted(costs, key=costs.__getitem__):
            if (seconds := seconds - costs[workload]) >= 0:
                fitting.append(workload)
        return fitting

    def _endpoint(self, server: str) -> Endpoint:
        if server not in self._running:
            began, stack = time.monotonic(), ExitStack()
            (scratch := self._scratch / server).mkdir()
            self._running[server] = stack.enter_context(self._contenders.serving(server, scratch)), stack
            WARM_UP.run(self._running[server][0], self._contenders.model, seed=0)
            print(f"{server} is started and warm after {time.monotonic() - began:.0f} s", flush=True)
        return self._running[server][0]

    def _stop_idle(self, finished: str | None) -> None:
        """Frees the memory of the servers that have nothing left to run."""
        for server in list(self._running):
            if server == finished or not any(self._is_due(server, one) for one in self._workloads):
                self._stop(server)

    def _stop(self, server: str) -> None:
        self._running.pop(server)[1].close()
