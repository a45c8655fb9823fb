"""Timeouts for the waits that every request has, which nearly never run out."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_SWEEP_SECONDS = 0.1


class CoarseTimeouts:
    """Timeouts that may be a tenth of a second late. They share one timer, which is much cheaper."""

    def __init__(self) -> None:
        self._deadlines: dict[asyncio.Task[object], float] = {}
        self._is_sweeping = False

    async def wait_for(self, work: Awaitable[T], seconds: float) -> T:
        """Raises `TimeoutError` after `seconds`. One task may have only one such wait at a time."""
        task = asyncio.current_task()
        assert task
        self._deadlines[task] = time.monotonic() + seconds
        if not self._is_sweeping:
            self._sweep_later()
        try:
            return await work
        except asyncio.CancelledError:
            if task not in self._deadlines and not task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._deadlines.pop(task, None)

    def _sweep(self) -> None:
        now = time.monotonic()
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[task]
            task.cancel()
        self._is_sweeping = False
        if self._deadlines:
            self._sweep_later()

    def _sweep_later(self) -> None:
        self._is_sweeping = True
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
