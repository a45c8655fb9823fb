"""What a supervisor and its engine process tell each other at start, as a line of JSON each way."""

from msgspec import Struct

from engine.config import EngineConfig
from engine.messages import ModelInfo


class Listening(Struct, frozen=True):
    """A socket on the network that the process inherits, so that its port outlasts a restart."""

    descriptor: int
    key: bytes


class Launch(Struct, frozen=True):
    config: EngineConfig
    socket_path: str
    listening: Listening | None = None


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


Report = ModelInfo | LoadFailed
