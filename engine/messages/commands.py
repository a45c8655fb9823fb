"""What an engine is asked."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from saltgate.engine.sampling_params import ReasoningState, SamplingParams
from saltgate.engine.vision.tiles import PromptTile

PriorityClass = Literal["high", "normal", "low"]
CopyRule = Literal["optional", "required", "spare"]

PRIORITY_CLASSES = get_args(PriorityClass)

UNSETTLED_TOKENS = 8
"""The end of a prompt that a template may rewrite in the next turn. That turn's snapshot lies before it."""


class SchedulingParams(Struct, frozen=True):
    """A request's opaque `owner` and its share. A higher `priority` goes first, and then weights decide.

    One that `may_wait` waits however long it takes, and is not refused for missing the first-token target.
    """

    owner: str = ""
    weight: float = 1
    priority: PriorityClass = "normal"
    may_wait: bool = False


class Allowance(Struct, frozen=True):
    """How many tokens each choice may have.

    At a `final` allowance a choice ends with "length". Short of any other it waits, without its blocks, and
    keeps one token in hand to end on, so such an allowance is at least 2. At 0, only the prompt is computed.
    """

    tokens: int
    final: bool


class RetainedRange(Struct, frozen=True, array_like=True):
    """A prompt's whole blocks from `start` to `stop`, to be kept until `until_ms` of Unix time.

    If the two are equal, it is the snapshot of a model's recurrent state at that offset.
    """

    start: int
    stop: int
    until_ms: int


class Retention(Struct, frozen=True):
    """The parts of a prompt to keep in the tiers. `owner` is opaque, and is for `PurgeOwners`.

    `renewed` counts from when the request starts, and `new` only if its prompt is computed to the end. If any
    is new, all deadlines move on by the time that took. The answer is `NoRoom` unless all of it fits.

    Renewed pages that the engine lacks are `copies`. If they are "optional" and nothing is new, it goes on
    without those that do not fit. "spare" ones must also leave the owner within its `share` of the room.
    """

    owner: str
    epoch: int
    renewed: list[RetainedRange] = []
    new: list[RetainedRange] = []
    share: float = 1
    copies: CopyRule = "optional"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Peer(Struct, frozen=True):
    """Another engine of the pool, which can resume the prompt after `tokens`.

    What has not come from there `deadline_ms` after it was asked for is computed.
    """

    endpoint: Endpoint
    tokens: int
    deadline_ms: int


class Generate(Struct, frozen=True, tag=True):
    """Continue `prompt`. Cached blocks are shared only among requests with the same `salt`.

    The reply keeps to `grammar`, which must have passed a trial: see `engine.grammar.trial`.
    One that `is_under_way` has had its wait at another engine, so it goes before its owner's others.
    A reply that `opens_turn` is a text of its own, and any other goes on from the prompt's text.
    `bad_words` and `reasoning` come from `engine.core.preparation`. One that `has_logprobs` got those of its
    prompt from another engine. The pixels of its `tiles` are sent only on `PixelsWanted`.
    """

    request_id: str
    prompt: Sequence[int]
    sampling: SamplingParams
    salt: bytes
    allowance: Allowance | None = None
    retention: Retention | None = None
    grammar: str | None = None
    scheduling: SchedulingParams = SchedulingParams()
    peer: Peer | None = None
    is_under_way: bool = False
    opens_turn: bool = False
    bad_words: list[list[int]] = []
    reasoning: ReasoningState = "possible"
    has_logprobs: bool = False
    tiles: list[PromptTile] = []

    @property
    def is_to_be_scored(self) -> bool:
        """Whether the engine is to send `PromptLogprobs`."""
        return self.sampling.scores_prompt and not self.has_logprobs


class Encode(Struct, frozen=True, tag=True):
    """Pool each of `inputs` into an embedding, or into a score, as the model's kind has it.

    In a pair for a reranker, the second text begins at its entry in `second_starts`. With `dimensions`, an
    embedding is cut to so many before it is normalized. The answer is `Encoded` events, and then `Finished`.
    """

    request_id: str
    inputs: list[list[int]]
    second_starts: list[int] = []
    dimensions: int | None = None
    scheduling: SchedulingParams = SchedulingParams()


class Pixels(Struct, frozen=True, tag=True):
    """One of the tiles that `PixelsWanted` asked for, as rows of RGB bytes."""

    request_id: str
    choice: int
    tile: int
    data: bytes


class Allow(Struct, frozen=True, tag=True):
    """Replace an allowance that is not final with one that is no smaller."""

    request_id: str
    allowance: Allowance


class Abort(Struct, frozen=True, tag=True):
    request_id: str


class Probe(Struct, frozen=True, tag=True):
    """Ask how much of `prompt` would be reused now, and renew what is stored of `renewed`.

    The answer is `Cached`.
    """

    request_id: str
    prompt: Sequence[int]
    salt: bytes
    tiles: list[PromptTile] = []
    renewed: list[RetainedRange] = []


class Subscribe(Struct, frozen=True, tag=True):
    """Ask for an `Occupancy` now, and for as long as the connection lasts. Each is a frame of its own."""


class PurgeOwners(Struct, frozen=True, tag=True):
    """Drop what is kept for each owner from before its epoch."""

    epochs: dict[str, int]


class FetchPages(Struct, frozen=True, tag=True):
    """Another engine asks for cached pages: see `engine.distributed.kv_transfer`."""

    names: list[bytes]
    deadline_ms: int


Command = Generate | Encode | Pixels | Allow | Abort | Probe | Subscribe | PurgeOwners | FetchPages
