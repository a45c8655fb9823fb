"""How the request path steers the jobs that a backend is executing."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from saltgate.engine.messages import Allowance

T = TypeVar("T")


class AbortedError(Exception):
    """A wait was cut short, because its request was aborted."""


class JobControl:
    """How far a request's jobs may generate, and whether they are to stop.

    An abort ends no task, because the backend must still report what it did.
    """

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.is_aborted = False
        self._watchers: list[Callable[[], object]] = []
        self._waiting: list[asyncio.Task[object]] = []

    def allow(self, allowance: Allowance) -> None:
        self.allowance = allowance
        for watcher in self._watchers:
            watcher()

    def abort(self) -> None:
        if not self.is_aborted:
            self.is_aborted = True
            for watcher in self._watchers:
                watcher()
            for task in self._waiting:
                task.cancel()

    @contextmanager
    def watched_by(self, watcher: Callable[[], object]) -> Iterator[None]:
        """Calls `watcher` after each new allowance and after the abort, for the length of the block."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    async def unless_aborted(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits `work()`. If the request is aborted first, cancels that and raises `AbortedError`."""
        if self.is_aborted:
            raise AbortedError
        task = asyncio.current_task()
        assert task
        self._waiting.append(task)
        try:
            return await work()
        except asyncio.CancelledError:
            if self.is_aborted and not task.uncancel():
                raise AbortedError from None
            raise
        finally:
            self._waiting.remove(task)

    async def wait_for_other_than(self, allowance: Allowance) -> None:
        """Returns once `allowance` has been replaced. Raises `AbortedError` if the request is aborted."""
        if self.allowance is allowance:
            with self.watched_by((changed := asyncio.Event()).set):
                await self.unless_aborted(changed.wait)
