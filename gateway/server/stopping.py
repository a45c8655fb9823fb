"""How the server stops: running requests get until a deadline, and whatever is cut short is still settled.

The supervisor takes the operator's signals. It sends each worker SIGTERM to drain, and HURRY to stop waiting.
"""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from granian.server import MPServer

from saltgate.gateway.server import watchdog
from saltgate.gateway.telemetry import metrics

if TYPE_CHECKING:
    from saltgate.gateway.services import Services

HURRY = signal.SIGUSR1

_FLUSH_SECONDS = 0.5  # for error events to reach their clients
_SETTLING_SECONDS = 30
_RESPAWN_SECONDS = 0.2


def _private_folder() -> Path:
    return Path(os.environ[metrics.FOLDER_VARIABLE])


class SupervisingServer(MPServer):
    """Granian's supervisor, with our handling of signals and a watchdog over its workers.

    It calls `finish_start` once the workers are spawned, so that they load meanwhile.
    """

    def __init__(self, drain_seconds: int, finish_start: Callable[[], None], **options: Any) -> None:
        super().__init__("saltgate", workers_kill_timeout=drain_seconds + _SETTLING_SECONDS, **options)
        self._drain_seconds = drain_seconds
        self._finish_start = finish_start
        self._has_started = False
        self._under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

    def startup(self, *arguments: Any, **options: Any) -> None:
        try:
            super().startup(*arguments, **options)  # type: ignore[no-untyped-call]
            self._finish_start()
            self._has_started = True
        except BaseException:
            for worker in self.wrks:
                worker.kill()  # type: ignore[no-untyped-call]
                worker.join()  # type: ignore[no-untyped-call]
            raise
        watch = watchdog.keep_watching
        threading.Thread(target=watch, args=(_private_folder(), self._worker_ids), daemon=True).start()

    def _worker_ids(self) -> list[int]:
        return [worker.inner.pid for worker in self.wrks.copy()]

    def _respawn_workers(self, *arguments: Any, **options: Any) -> None:
        # Granian gives up if a worker dies twice in five seconds, which would take the healthy ones down too.
        time.sleep(_RESPAWN_SECONDS)
        super()._respawn_workers(*arguments, **options)
        self.respawned_wrks.clear()

    def signal_handler_interrupt(self, number: int, _frame: object) -> None:
        if not self._has_started:  # there is nothing to drain
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(0)
        if not self.interrupt_signal:
            super().signal_handler_interrupt()  # type: ignore[no-untyped-call]
            with suppress(OSError):  # the terminal may be gone
                click.echo(
                    f"\nStopping. Running requests have {self._drain_seconds} s; Ctrl-C again ends them now."
                )
        elif number == signal.SIGINT:
            for worker in multiprocessing.active_children():
                assert worker.pid
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, HURRY)

    def signal_handler_reload(self, number: int, frame: object) -> None:
        # Granian would restart the worker, and a closed terminal would leave the server running.
        if not self._under_nohup:
            self.signal_handler_interrupt(number, frame)


class WorkerDrain:
    """A worker's side of stopping: it takes no new requests, and ends the running ones at the deadline."""

    def __init__(self, services: "Services") -> None:
        self._services = services
        self._hurry = asyncio.Event()
        self._deadline: asyncio.Task[None] | None = None
        self._beating: asyncio.Task[None] | None = None

    async def take_over_signals(self) -> None:
        # Granian's own handler blocks for good if it is signalled again and again. So it keeps only SIGINT,
        # which we raise once. The worker's own session keeps the terminal's Ctrl-C away.
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._begin)
        loop.add_signal_handler(HURRY, self._hurry.set)
        self._beating = asyncio.create_task(watchdog.keep_beating(_private_folder()))

    def _begin(self) -> None:
        if self._deadline is None:
            self._services.is_draining = True
            signal.raise_signal(signal.SIGINT)
            self._deadline = asyncio.create_task(self._cut_short_at_deadline())

    async def _cut_short_at_deadline(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), self._services.config.drain_seconds)
        await self._services.close()
        await asyncio.sleep(_FLUSH_SECONDS)
        os._exit(0)  # Granian would wait for ever on a client that neither sends nor reads
