"""Runs each step in a process of its own, since after a fault in a kernel a process cannot use its GPU."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.gpu.results import Failure, Result, Unfinished


class Step(NamedTuple):
    name: str
    run: Callable[[], Iterable[Result]]


def results_of(step: Step, seconds: float) -> Iterator[Result]:
    """The step's results as they come, and last a `Failure` or `Unfinished` if it does not end well."""
    if seconds <= 0:
        yield Unfinished(0)
        return
    context, deadline = multiprocessing.get_context("forkserver"), time.monotonic() + seconds
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=[step, theirs])
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            if (result := ours.recv()) is None:
                return
            yield result
        yield Unfinished(seconds)
    except EOFError:
        process.join()
        yield Failure(f"its process ended with status {process.exitcode}")
    finally:
        process.kill()
        process.join()
        ours.close()


def _send_results(step: Step, pipe: Connection) -> None:
    try:
        for result in step.run():
            pipe.send(result)
    except Exception:  # noqa: BLE001
        pipe.send(Failure(traceback.format_exc()))
    pipe.send(None)
