"""How the server stops: running requests get until a deadline, and whatever is cut short is still settled.

The supervisor takes the operator's signals. It sends each worker SIGTERM to drain, and HURRY to stop waiting.
"""

import asyncio
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from granian.server import MPServer

if TYPE_CHECKING:
    from gateway.services import Services

HURRY = signal.SIGUSR1

_LAST_WORDS_SECONDS = 0.5  # for error events to reach their clients
_SETTLING_SECONDS = 30
_RESPAWN_SECONDS = 0.2


class SupervisingServer(MPServer):
    def __init__(self, drain_seconds: int, **options: Any) -> None:
        super().__init__("saltgate", workers_kill_timeout=drain_seconds + _SETTLING_SECONDS, **options)
        self._drain_seconds = drain_seconds
        self._under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

    def _respawn_workers(self, *arguments: Any, **options: Any) -> None:
        # Granian gives up if a worker dies twice in five seconds, which would take the healthy ones down too.
        time.sleep(_RESPAWN_SECONDS)
        super()._respawn_workers(*arguments, **options)
        self.respawned_wrks.clear()

    def signal_handler_interrupt(self, number: int, _frame: object) -> None:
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
    def __init__(self, services: "Services") -> None:
        self._services = services
        self._hurry = asyncio.Event()
        self._deadline: asyncio.Task[None] | None = None

    async def take_over_signals(self) -> None:
        # Granian's own handler blocks for good if it is signalled again and again. So it keeps only SIGINT,
        # which we raise once, and a session of our own keeps the terminal's Ctrl-C away.
        os.setsid()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._begin)
        loop.add_signal_handler(HURRY, self._hurry.set)

    def _begin(self) -> None:
        if self._deadline is None:
            self._services.is_draining = True
            signal.raise_signal(signal.SIGINT)
            self._deadline = asyncio.create_task(self._cut_short_at_deadline())

    async def _cut_short_at_deadline(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), self._services.config.drain_seconds)
        await self._services.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        os._exit(0)  # Granian would wait for ever on a client that neither sends nor reads
