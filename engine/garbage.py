"""Keeps Python's garbage collector out of a process's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def making_permanent_objects() -> Iterator[None]:
    """For imports, and other work whose objects last as long as the process. No collection walks them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
