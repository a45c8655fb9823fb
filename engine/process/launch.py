"""What a supervisor and its engine process tell each other at start, as a frame of JSON each way.

After that the engine writes only heartbeats: see `engine.process.watchdog`.
"""

from msgspec import Struct

from saltgate.engine.config import EngineConfig
from saltgate.engine.messages import Endpoint, ModelInfo


class InheritedSocket(Struct, frozen=True):
    """A socket on the network that the process inherits, so that its port outlasts a restart."""

    descriptor: int
    key: bytes


class StageAddresses(Struct, frozen=True):
    """Where the earlier stages of an engine's pipeline listen, and their key."""

    endpoints: list[Endpoint]
    key: bytes


class Launch(Struct, frozen=True):
    """With a `stage`, the process is that earlier stage of an engine elsewhere, which calls it."""

    config: EngineConfig
    socket_path: str
    listening: InheritedSocket | None = None
    earlier_stages: StageAddresses | None = None
    stage: int | None = None


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


Report = ModelInfo | LoadFailed
