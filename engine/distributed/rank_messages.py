"""What rank 0 and the other ranks say to each other, in MessagePack. Activations go through the group.

Each rank has two lines: one for the engine's thread, and one for pages, which move while steps run.
"""

from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from engine.config import EngineConfig
from engine.models.plan import CacheKind


class Load(Struct, tag=True):
    config: EngineConfig
    rank: int
    gpu: int | None


class Connect(Struct, tag=True):
    pass


class Allocate(Struct, tag=True):
    """Caches for the steps that follow."""

    page_counts: dict[CacheKind, int]


class Measure(Struct, tag=True):
    """Let go of the caches, and answer with the GPU memory that is left."""


class Step(Struct, tag=True):
    """It has no answer. The embeddings follow by broadcast."""

    index_lists: list[list[int]]


class ReadPages(Struct, tag=True):
    kind: CacheKind
    blocks: list[int]


class WritePages(Struct, tag=True):
    kind: CacheKind
    blocks: list[int]
    contents: list[bytes]


class Answer(Struct):
    error: str | None = None
    spare_bytes: int = 0
    contents: list[bytes] = []


Order = Load | Connect | Allocate | Measure | Step
PageOrder = ReadPages | WritePages


class Line:
    """One end of a pair of sockets. Once the other end is gone, it raises `OSError` or `EOFError`."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)  # for its framing alone: `send` and `recv` would pickle

    def send(self, message: Struct) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)
