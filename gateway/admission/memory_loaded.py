"""The totals that are loaded on demand. It is the twin of `lua/loaded.lua`: change both together."""

from collections import deque
from dataclasses import dataclass, field

from saltgate.gateway.admission import operations as op


@dataclass(slots=True)
class _Total:
    epoch: int
    generation: int
    spent: int = 0
    used_ms: int = 0
    is_known: bool = False
    watchers: set[str] = field(default_factory=set)


class LoadedTotals:
    """Totals that may be dropped at any time, since one that is missing is asked for and never taken as 0."""

    def __init__(self) -> None:
        self._totals: dict[str, _Total] = {}
        self._queue: deque[tuple[str, int]] = deque()  # each total once, with when it was queued
        self._epoch = 0

    def watch(self, name: str, generation: int, worker_id: str, now_ms: int) -> None:
        if name not in self._totals:
            self._queue.append((name, now_ms))
        total = self._totals[name] = self._current(name, generation) or _Total(self._epoch, generation)
        total.used_ms = now_ms
        total.watchers.add(worker_id)

    def raise_to(self, name: str, spent: int) -> None:
        if total := self._current(name):
            total.spent = max(total.spent, spent)

    def load(self, name: str, spent: int, worker_id: str) -> None:
        if (total := self._current(name)) and worker_id in total.watchers:
            total.watchers.remove(worker_id)
            total.is_known = True
            self.raise_to(name, spent)

    def use(self, name: str, generation: int, now_ms: int) -> bool:
        """Whether the total is known. If so, it is not idle."""
        if not ((total := self._current(name, generation)) and total.is_known):
            return False
        total.used_ms = now_ms
        return True

    def spent(self, name: str) -> int:
        return self._totals[name].spent

    def distrust_all(self) -> None:
        """Has every total loaded again, since usage may have been posted that the store never heard of."""
        self._epoch += 1

    def drop_idle(self, most: int, now_ms: int) -> None:
        """Looks at so many of the oldest. Past the bound on their number, it drops those in use too."""
        for _ in range(most):
            is_full = len(self._queue) > op.MOST_LOADED
            if not self._queue or (self._queue[0][1] + op.IDLE_MS > now_ms and not is_full):
                return
            name, _ = self._queue.popleft()
            if is_full or self._totals[name].used_ms + op.IDLE_MS <= now_ms:
                del self._totals[name]
            else:
                self._queue.append((name, now_ms))

    def _current(self, name: str, generation: int = 0) -> _Total | None:
        total = self._totals.get(name)
        return total if total and total.epoch == self._epoch and total.generation >= generation else None
