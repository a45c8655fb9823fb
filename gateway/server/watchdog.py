"""Kills an HTTP worker that makes no progress. The supervisor then replaces it, as after any death.

A worker's event loop touches a file as it turns. A busy one misses that too, but uses the processor.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import structlog

_POLL_SECONDS = 0.5
_FROZEN_SECONDS = 10
_BUSY_SECONDS = 300  # after which it is taken to be in an endless loop
_LEAST_WORK_SECONDS = 0.1  # of the processor's time; threads beside a blocked loop use less

_log = structlog.get_logger()


async def keep_beating(folder: Path) -> None:
    file = _beat_file(folder, os.getpid())
    while True:
        with suppress(OSError):  # the folder goes with the supervisor
            file.touch()
        await asyncio.sleep(_POLL_SECONDS)


class Progress:
    """One worker's progress. Time is counted in polls, so that a pause of the whole machine is no stall."""

    def __init__(self, folder: Path, process_id: int) -> None:
        self.process = psutil.Process(process_id)
        self.file = _beat_file(folder, process_id)
        self._beat: int | None = None
        self._work_seconds = 0.0
        self._silent_seconds = self._idle_seconds = 0.0

    def has_stalled(self) -> bool:
        """Whether the worker has stalled. Each call counts as one poll."""
        beat = self.file.stat().st_mtime_ns if self.file.exists() else None
        work_seconds = sum(self.process.cpu_times()[:2])
        has_beaten, self._beat = beat != self._beat, beat
        may_be_loading = beat is None and self.process.status() != psutil.STATUS_STOPPED
        self._silent_seconds = 0 if has_beaten else self._silent_seconds + _POLL_SECONDS
        if has_beaten or may_be_loading or work_seconds - self._work_seconds >= _LEAST_WORK_SECONDS:
            self._work_seconds, self._idle_seconds = work_seconds, 0
        else:
            self._idle_seconds += _POLL_SECONDS
        return self._idle_seconds >= _FROZEN_SECONDS or self._silent_seconds >= _BUSY_SECONDS


def keep_watching(folder: Path, worker_ids: Callable[[], Iterable[int]]) -> None:
    watched: dict[int, Progress] = {}
    while True:
        time.sleep(_POLL_SECONDS)
        alive = set(worker_ids())
        for process_id in watched.keys() - alive:
            watched.pop(process_id).file.unlink(missing_ok=True)
        for process_id in alive:
            with suppress(psutil.NoSuchProcess, OSError):
                progress = watched[process_id] = watched.get(process_id) or Progress(folder, process_id)
                if progress.has_stalled():
                    _log.error("a worker makes no progress, and is replaced", process=process_id)
                    progress.process.kill()


def _beat_file(folder: Path, process_id: int) -> Path:
    return folder / f"{process_id}.beat"
