"""A worker's background jobs, each of which runs until it is cancelled."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

import structlog

_RESTART_SECONDS = 1.0
_STOP_SECONDS = 3

_log = structlog.get_logger()

BackgroundJob = Callable[[], Awaitable[None]]


def start_all(jobs: Iterable[BackgroundJob]) -> list[asyncio.Task[None]]:
    return [asyncio.create_task(_keep_running(job)) for job in jobs]


async def stop_all(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=_STOP_SECONDS)


@asynccontextmanager
async def running(jobs: Iterable[BackgroundJob]) -> AsyncIterator[None]:
    tasks = start_all(jobs)
    try:
        yield
    finally:
        await stop_all(tasks)


async def _keep_running(job: BackgroundJob) -> None:
    while True:
        try:
            await job()
        except Exception as error:  # noqa: BLE001  (a fault of ours must not leave the worker half alive)
            _log.error("a background job failed", exc_info=error)
        await asyncio.sleep(_RESTART_SECONDS)
