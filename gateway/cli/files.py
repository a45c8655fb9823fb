"""The files that commands write."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import click

T = TypeVar("T")

OUTPUT = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def format_by_name(path: Path | None, by_suffix: Mapping[str, T]) -> T | None:
    """The format that the file's suffix names, or `None` if it has no suffix."""
    if path is None or not path.suffix:
        return None
    if not (fitting := [suffix for suffix in by_suffix if path.name.lower().endswith(suffix)]):
        raise click.UsageError(f"end the file's name in one of {', '.join(by_suffix)}, or give --format")
    return by_suffix[max(fitting, key=len)]


def check_folder_of(path: Path) -> None:
    """Fail now if `path` cannot be written, and not after the long work whose result it is to hold."""
    if not os.access(path.resolve().parent, os.W_OK):
        raise click.ClickException(f"cannot write {path}: its folder is missing or read-only")


@contextmanager
def writing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file for writing, so that it appears whole or not at all. "-" is standard output."""
    try:
        if str(path) == "-":
            yield sys.stdout.buffer
        elif path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as file:
                yield file
        else:
            yield from _replacing(path.resolve(), 0o600 if private else 0o666)
    except BrokenPipeError:
        raise  # click ends quietly on it, as `| head` expects
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror or error}") from error


def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.unlink(missing_ok=True)  # one that a killed command left would keep its mode
        with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or after a power cut the name could lead to half of it
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
