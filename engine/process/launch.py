"""What a supervisor and its engine process tell each other at start, as a frame of JSON each way.

After that the engine writes only heartbeats: see `engine.process.watchdog`.
"""

from msgspec import Struct

from saltgate.engine.config import EngineConfig
from saltgate.engine.messages import ModelInfo


class InheritedSocket(Struct, frozen=True):
    """A socket on the network that the process inherits, so that its port outlasts a restart."""

    descriptor: int
    key: bytes


class Launch(Struct, frozen=True):
    config: EngineConfig
    socket_path: str
    listening: InheritedSocket | None = None


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


Report = ModelInfo | LoadFailed
