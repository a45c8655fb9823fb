"""The processes of the ranks after the first, and what rank 0 tells them. If one dies, all are stopped.

Each rank has two channels: one for the engine's thread, and one for pages, which move while steps run.
Activations go through the group.
"""

import logging
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.config import EngineConfig
from saltgate.engine.devices.collectives import RankGroup
from saltgate.engine.distributed.framing import READ_SIZE, FrameReader, frame
from saltgate.engine.distributed.lifetime import OnLoss
from saltgate.engine.errors import ModelError
from saltgate.engine.runtime.spans import StepIndices

_FOLLOWER = "saltgate.engine.distributed.follower"
_DYING_SECONDS = 1  # a rank's sockets close a moment before it has a status

_log = logging.getLogger(__name__)


class LoadModel(Struct, tag=True):
    config: EngineConfig
    rank: int
    stage: int
    gpu: int | None


class Connect(Struct, tag=True):
    pass


class Allocate(Struct, tag=True):
    """Allocate caches for the steps that follow, which give the features of those layers."""

    page_counts: dict[CacheKind, int]
    feature_layers: tuple[int, ...] = ()


class Measure(Struct, tag=True):
    """Free the caches, and reply with the GPU memory that is left."""


class RunStep(Struct, tag=True):
    """Compute a step, whose embeddings follow by broadcast. There is no reply."""

    indices: StepIndices
    width: int  # of the embeddings


class ReadPages(Struct, tag=True):
    kind: CacheKind
    blocks: list[int]


class WritePages(Struct, tag=True):
    kind: CacheKind
    blocks: list[int]
    contents: list[bytes]


class RankReply(Struct):
    error: str | None = None
    spare_bytes: int = 0
    contents: list[bytes] = []


RankCommand = LoadModel | Connect | Allocate | Measure | RunStep
PageCommand = ReadPages | WritePages


class RankChannel:
    """One end of a pair of sockets. Once the other end is gone, it raises `OSError` or `EOFError`."""

    def __init__(self, descriptor: int) -> None:
        self._connection = socket.socket(fileno=descriptor)
        self._frames = FrameReader()
        weakref.finalize(self, self._connection.close).atexit = False

    def send(self, message: Struct) -> None:
        self._connection.sendall(frame(message))

    def receive(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self._frames.read(lambda: self._connection.recv(READ_SIZE)), type=kind)


class _Rank:
    def __init__(self, folder: Path) -> None:
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        self.steps, self.pages = (RankChannel(one.detach()) for one in ours)
        with theirs[0], theirs[1]:
            descriptors = [one.fileno() for one in theirs]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _FOLLOWER, folder, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for rank 0 to deal with
            )


class Ranks:
    """Starts and commands the other ranks. If one dies before `stop`, a thread calls `on_loss`."""

    def __init__(self, group: RankGroup) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="saltgate-ranks-"))
        self.on_loss: OnLoss = None
        self._group = group
        self._ranks = [_Rank(self.folder) for _ in range(group.shard.size - 1)]
        self._moving_pages, self._stopping = threading.Lock(), threading.Lock()
        self._has_stopped = threading.Event()
        self._cause: str | None = None
        for number, rank in enumerate(self._ranks, 1):
            threading.Thread(target=self._watch, args=[number, rank.process], daemon=True).start()

    def send(self, command: Struct) -> None:
        self.send_each([command] * len(self._ranks))

    def send_each(self, commands: Sequence[Struct]) -> None:
        with self.lockstep():
            for rank, command in zip(self._ranks, commands, strict=True):
                rank.steps.send(command)

    def replies(self) -> list[RankReply]:
        with self.lockstep():
            return _replies([rank.steps for rank in self._ranks])

    def move_pages(self, commands: Sequence[PageCommand]) -> list[RankReply]:
        """Sends each rank its command and waits for the replies. Any thread may call this."""
        with self._moving_pages, self.lockstep():
            for rank, command in zip(self._ranks, commands, strict=True):
                rank.pages.send(command)
            return _replies([rank.pages for rank in self._ranks])

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Guards work that all ranks do together. If it fails they are out of step, and are stopped."""
        if self._cause:
            raise ModelError(self._cause)
        try:
            yield
        except BaseException as error:
            may_have_died = isinstance(error, OSError | EOFError | RuntimeError)
            if may_have_died and self._has_stopped.wait(_DYING_SECONDS):
                raise ModelError(self._cause) from error
            self.stop(f"the ranks were stopped after {error!r}; load the model again")
            raise

    def stop(self, cause: str = "the ranks were stopped") -> bool:
        """Kills the ranks, which hold nothing worth saving. Returns whether they were still running."""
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
            _log.error("a rank died: number %s, with status %s", number, status)
            self.on_loss()
        if number == 1:  # every stop ends it, and once is enough
            with suppress(RuntimeError):
                self._group.abort()


def _replies(channels: list[RankChannel]) -> list[RankReply]:
    replies: list[RankReply] = []
    for number, channel in enumerate(channels, 1):
        replies.append(reply := channel.receive(RankReply))
        if reply.error:
            raise ModelError(f"rank {number}: {reply.error}")
    return replies
