"""Threads that owners share fairly."""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")
_Job = tuple[Future[Any], Callable[[], object]]


class FairThreads:
    """A thread pool in which an owner has `per_owner` jobs at most, and its others wait their turn outside.

    So a job waits behind no more than that many of each other owner's. With a `niceness`, the threads give
    way to the model's.
    """

    def __init__(self, name: str, threads: int, *, per_owner: int, niceness: int = 0) -> None:
        self._pool = ThreadPoolExecutor(threads, name, _lower_priority, (niceness,))
        self._per_owner = per_owner
        self._lock = threading.Lock()
        self._in_pool: Counter[str] = Counter()
        self._waiting: dict[str, deque[_Job]] = {}

    def submit(self, owner: str, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            self._waiting.setdefault(owner, deque()).append((future, job))
            self._start_next(owner)
        return future

    def _start_next(self, owner: str) -> None:
        if waiting := self._waiting[owner]:
            if self._in_pool[owner] < self._per_owner:
                self._in_pool[owner] += 1
                self._pool.submit(self._run, owner, *waiting.popleft())
        elif not self._in_pool[owner]:
            del self._waiting[owner], self._in_pool[owner]

    def _run(self, owner: str, future: Future[Any], job: Callable[[], object]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # noqa: BLE001  (whoever asks for the result gets it)
                future.set_exception(error)
        with self._lock:
            self._in_pool[owner] -= 1
            self._start_next(owner)


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # elsewhere it is the whole process's
        with suppress(OSError):
            os.nice(niceness)
