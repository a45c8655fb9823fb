"""The processes of the ranks after the first, as rank 0 sees them. They stand or fall together."""

import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog
from msgspec import Struct

from engine.distributed.group import Group
from engine.distributed.rank_messages import Answer, Line, PageOrder
from engine.errors import ModelError

_DYING_SECONDS = 1  # a rank's sockets close a moment before it has a status

_log = structlog.get_logger()


class _Rank:
    def __init__(self, folder: Path) -> None:
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        self.steps, self.pages = (Line(one.detach()) for one in ours)
        with theirs[0], theirs[1]:
            descriptors = [one.fileno() for one in theirs]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.distributed.follower", folder, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for rank 0 to deal with
            )


class Ranks:
    """`on_loss` is called, on another thread, if one dies before `stop`."""

    def __init__(self, group: Group) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="saltgate-ranks-"))
        self.on_loss: Callable[[], object] | None = None
        self._group = group
        self._ranks = [_Rank(self.folder) for _ in range(group.shard.size - 1)]
        self._moving_pages, self._stopping = threading.Lock(), threading.Lock()
        self._has_stopped = threading.Event()
        self._cause: str | None = None
        for number, rank in enumerate(self._ranks, 1):
            threading.Thread(target=self._watch, args=[number, rank.process], daemon=True).start()

    def tell(self, order: Struct) -> None:
        self.tell_each([order] * len(self._ranks))

    def tell_each(self, orders: Sequence[Struct]) -> None:
        with self.in_step():
            for rank, order in zip(self._ranks, orders, strict=True):
                rank.steps.send(order)

    def answers(self) -> list[Answer]:
        with self.in_step():
            return _answers([rank.steps for rank in self._ranks])

    def move_pages(self, orders: Sequence[PageOrder]) -> list[Answer]:
        """One order for each rank. For any thread."""
        with self._moving_pages, self.in_step():
            for rank, order in zip(self._ranks, orders, strict=True):
                rank.pages.send(order)
            return _answers([rank.pages for rank in self._ranks])

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For work that all ranks do together. If it breaks off, they could never agree again, and stop."""
        if self._cause:
            raise ModelError(self._cause)
        try:
            yield
        except BaseException as error:
            if isinstance(error, OSError | EOFError | RuntimeError) and self._has_stopped.wait(
                _DYING_SECONDS
            ):
                raise ModelError(self._cause) from error
            self.stop(f"the ranks were stopped after {error!r}; load the model again")
            raise

    def stop(self, cause: str = "the ranks were stopped") -> bool:
        """Whether they were still running. They hold nothing that would have to be saved."""
        with self._stopping:
            if self._cause:
                return False
            self._cause = cause
        for rank in self._ranks:
            rank.process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._has_stopped.set()
        return True

    def _watch(self, number: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if self.stop(f"rank {number} of the model ended with status {status}") and self.on_loss:
            _log.error("a rank died", rank=number, status=status)
            self.on_loss()
        if number == 1:  # every stop ends it, and once is enough
            with suppress(RuntimeError):
                self._group.abort()


def _answers(lines: list[Line]) -> list[Answer]:
    answers: list[Answer] = []
    for number, line in enumerate(lines, 1):
        answers.append(answer := line.receive(Answer))
        if answer.error:
            raise ModelError(f"rank {number}: {answer.error}")
    return answers
