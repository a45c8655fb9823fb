"""Starts an engine process, which imports torch and then waits to be told its model.

Importing torch is the longest part of a start. This module imports nothing, so that it can come first.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

Child = subprocess.Popen[bytes]


def spawn(descriptors: Sequence[int] = ()) -> Child:
    # -P keeps a folder called "saltgate" in the working directory from being taken for ours.
    # A session of its own keeps Ctrl-C away from it, so that streams can drain.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "saltgate.engine.process"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        pass_fds=descriptors,
    )


@contextmanager
def spawned_ahead(count: int) -> Iterator[list[Child]]:
    """Processes for supervisors to use. Any that is still running at the end is killed."""
    spares = [spawn() for _ in range(count)]
    try:
        yield spares
    finally:
        discard(spares)


def discard(spares: list[Child]) -> None:
    while spares:
        with spares.pop() as child:
            child.kill()
