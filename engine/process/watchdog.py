"""Tells an engine that hangs from one whose step, or whose loading, is only long."""

import os
import selectors
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

IDLE_SECONDS = 10.0
"""How long an engine may neither finish a step nor work on one."""

_IDLE_LOAD_SECONDS = 600.0  # a download may wait minutes for its first byte
_POLL_SECONDS = 0.5
_LEAST_CPU_SHARE = 0.02  # more than the background threads of an idle engine take


class HungError(Exception):
    """The engine makes no progress. The message says what was seen."""


class Heartbeat:
    """Tells the watchdog that the engine's loop is alive. The loop calls it at every turn, busy or not."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe = pipe
        self._due = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _POLL_SECONDS / 2
            with suppress(OSError):  # the supervisor is behind, or gone
                os.write(self._pipe, b"\n")


class _Activity(NamedTuple):
    """What some processes have done since they began."""

    cpu_seconds: float = 0
    io: int = 0  # calls and bytes together


class Watchdog:
    """Watches one engine process and its ranks for the supervisor.

    It counts its own polls and not the clock, so a machine that was suspended does not look like a hang.
    """

    def __init__(self, pid: int, pipe: int) -> None:
        self._pipe = pipe
        self._engine = psutil.Process(pid)
        self._processes = [self._engine]
        self._all_ran_at = time.monotonic()

    def read(self, step_seconds: float | None) -> bytes:
        """What the engine writes next, which is nothing once it has ended. Raises `HungError`.

        While it works, it may take `step_seconds`. Without those it is loading, which may take any time.
        """
        most_idle = _IDLE_LOAD_SECONDS if step_seconds is None else IDLE_SECONDS
        silent, idle, before = 0.0, 0.0, self._work()
        with selectors.DefaultSelector() as selector:
            selector.register(self._pipe, selectors.EVENT_READ)
            while not selector.select(_POLL_SECONDS):
                self._find_ranks()
                silent, idle, work = silent + _POLL_SECONDS, idle + _POLL_SECONDS, self._work()
                has_computed = abs(work.cpu_seconds - before.cpu_seconds) > _LEAST_CPU_SHARE * most_idle
                if has_computed or work.io != before.io:
                    idle, before = 0, work
                if idle >= most_idle:
                    raise HungError(f"it has done nothing for {idle:g} s")
                if step_seconds and silent >= step_seconds:
                    raise HungError(f"one step has taken {silent:g} s")
        return os.read(self._pipe, 1 << 16)

    def kill(self) -> None:
        """Kills the engine and its ranks. A hung rank would not see the engine end, and would keep memory."""
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _find_ranks(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._processes = [self._engine, *(self._engine.children(recursive=True) or self._processes[1:])]

    def _work(self) -> _Activity:
        """Their activity so far. Raises `HungError` if one stays stopped, as an idle rank would not show."""
        cpu_seconds, io, is_stopped = 0.0, 0, False
        for process in self._processes:
            with suppress(psutil.Error), process.oneshot():
                is_stopped |= process.status() == psutil.STATUS_STOPPED
                cpu_seconds += sum(process.cpu_times()[:2])
                io += sum(process.io_counters()) if psutil.LINUX else 0
        if not is_stopped:
            self._all_ran_at = time.monotonic()
        elif time.monotonic() - self._all_ran_at > IDLE_SECONDS:
            raise HungError(f"one of its processes has been stopped for {IDLE_SECONDS:g} s")
        return _Activity(cpu_seconds, io)
