"""What a supervisor and its engine process tell each other at start, as a line of JSON each way."""

from msgspec import Struct

from engine.config import EngineConfig
from engine.messages import ModelInfo


class Launch(Struct, frozen=True):
    config: EngineConfig
    socket_path: str


class LoadFailed(Struct, frozen=True, tag=True):
    message: str


Report = ModelInfo | LoadFailed
