"""What an engine publishes about its load and its room."""

from msgspec import Struct

from saltgate.engine.messages.model_info import ModelInfo, TierTokens

REPEAT_SECONDS = 2.0
"""An `Occupancy` that has not changed is sent again this often, as a sign of life."""


class Load(Struct, frozen=True):
    """An engine's sequences, how many may run at once, and the tokens that it has computed so far."""

    engine_id: str
    running: int
    waiting: int
    capacity: int | None
    prompt_tokens: int
    output_tokens: int = 0


class LeaseRoom(Struct, frozen=True):
    """The tokens that can be retained, those that are `taken`, and the most that one prompt can add."""

    size: int = 0
    taken: int = 0
    free: int = 0


class Occupancy(Struct, frozen=True):
    """How full an engine is. Unless it `takes_writes` its disk is full or broken, and it promises nothing."""

    used: TierTokens = TierTokens(0, 0, 0)
    room: LeaseRoom = LeaseRoom()
    takes_writes: bool = True
    requests: int = 0
    offloaded_bytes_read: int = 0  # since it started, by the device of its own process
    load: Load | None = None

    @staticmethod
    def when_empty(info: ModelInfo) -> "Occupancy":
        return Occupancy(room=LeaseRoom(info.keepable_tokens, 0, info.keepable_tokens))
