"""Copies weights on other threads, while the next ones are read and checked.

Torch's own threads would spin between the copies, on cores that a starting gateway needs.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

Copy = Callable[[NDArray[Any], NDArray[Any]], None]
"""Takes the destination, and then the source."""

_MOST_THREADS = 4  # which keep up with the one that reads
_PENDING_A_THREAD = 2  # each keeps its source in memory


@contextmanager
def background_copies(threads: int) -> Iterator[Copy]:
    """Yields a function that starts a copy. The block ends once all are done."""
    threads = min(threads, _MOST_THREADS)
    pending: deque[Future[None]] = deque()

    def start(destination: NDArray[Any], source: NDArray[Any]) -> None:
        pending.append(pool.submit(np.copyto, destination, source))
        if len(pending) > threads * _PENDING_A_THREAD:
            pending.popleft().result()

    with ThreadPoolExecutor(threads) as pool:
        yield start
        for copy in pending:
            copy.result()
