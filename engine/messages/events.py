"""What an engine answers."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.messages.logprobs import Sample, TokenLogprobs

FinishReason = Literal["stop", "length", "grammar_failed"]
TransferOutcome = Literal["done", "failed"]


class PixelsWanted(Struct, frozen=True, tag=True):
    """A choice waits for the `Pixels` of these of its prompt's tiles, which the cache lacks.

    It comes before `Started`. It comes again for the tiles that follow, if they were too many to hold at
    once, and if the choice was preempted or paused and the cache has lost them.
    """

    request_id: str
    choice: int
    tiles: list[int]


class Started(Struct, frozen=True, tag=True):
    """The request has its first blocks. `reused_tokens` is final: preemption does not change it.

    `transfer` is set if it asked its peer for any. It is sent after the request's first step, which took
    `computed_seconds`.
    """

    request_id: str
    reused_tokens: int
    transfer: TransferOutcome | None = None
    computed_seconds: float = 0


class PromptLogprobs(Struct, frozen=True, tag=True):
    """The prompt's tokens from index `start` on, as far as one step went. All come before any `Delta`."""

    request_id: str
    start: int
    samples: list[Sample]


class Delta(Struct, frozen=True, tag=True, gc=False):
    """New tokens of one choice. Text and logprobs lag while a character or a stop string is incomplete."""

    request_id: str
    choice: int
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None
    stop_string: str | None = None

    @staticmethod
    def joined(deltas: "list[Delta]") -> "Delta":
        """Successive deltas of one choice, as one."""
        return replace(
            deltas[-1],
            token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
            text="".join(delta.text for delta in deltas),
            logprobs=[token for delta in deltas for token in delta.logprobs],
        )


class Encoded(Struct, frozen=True, tag=True):
    """The results of `count` inputs from index `start` on, one after another, in little-endian float32.

    The engine began the request `computed_seconds` ago.
    """

    request_id: str
    start: int
    count: int
    values: bytes
    computed_seconds: float = 0


class Finished(Struct, frozen=True, tag=True):
    """The last event of a request that ran or was aborted, with the work that was done for it."""

    request_id: str
    reused_tokens: int
    computed_prompt_tokens: int
    output_tokens: int
    aborted: bool
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Refused(Struct, frozen=True, tag=True):
    """The only event of a request whose first token would be `late_seconds` past the target."""

    request_id: str
    late_seconds: float


class NoRoom(Struct, frozen=True, tag=True):
    """The only event of a request whose `Retention` does not fit."""

    request_id: str


class Failed(Struct, frozen=True, tag=True):
    """The last event of a request that the engine could not take or could not finish."""

    request_id: str
    message: str


class Cached(Struct, frozen=True, tag=True):
    request_id: str
    tokens: int


Event = (
    PixelsWanted | Started | PromptLogprobs | Delta | Encoded | Finished | Refused | Failed | Cached | NoRoom
)
Progress = Started | PromptLogprobs | Delta
"""What a request that generates hears of its work, before its last event."""
LAST_EVENTS = (Finished, Refused, Failed, Cached, NoRoom)
