import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file appears whole or not at all. "-" is standard output."""
    try:
        if str(path) == "-":
            yield sys.stdout.buffer
        elif path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as file:
                yield file
        else:
            yield from _replacing(path.resolve())
    except BrokenPipeError:
        raise  # click ends quietly on it, as `| head` expects
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror or error}") from error


def _replacing(path: Path) -> Iterator[BinaryIO]:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
