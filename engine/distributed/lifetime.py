"""Ties a model's processes to each other: they live as long as its source, and all end if one does."""

import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn, Protocol

OnLoss = Callable[[], object] | None
"""Is called from a thread if one of the processes dies."""


class Processes(Protocol):
    """Ranks, or stages."""

    on_loss: OnLoss

    def lockstep(self) -> AbstractContextManager[None]: ...
    def stop(self) -> bool: ...


@contextmanager
def living_with(source: object, processes: Processes, on_loss: OnLoss) -> Iterator[None]:
    """Stops the processes if the block fails, and otherwise once `source` is garbage collected."""
    try:
        yield
    except BaseException:
        processes.stop()
        raise
    processes.on_loss = on_loss
    with processes.lockstep():  # it raises if one died a moment ago
        weakref.finalize(source, processes.stop)


def leave() -> NoReturn:
    """Exits without the interpreter's clean-up, which could hang in a collective."""
    os._exit(1)


def run_then_leave(job: Callable[[], object]) -> NoReturn:
    try:
        job()
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        leave()
