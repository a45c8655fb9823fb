"""What the engine is asked and what it answers, the same in one process and across its socket."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.checkpoints.modules import ModelKind as ModelKind
from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.engine.sampling_params import ReasoningState, SamplingParams
from saltgate.engine.vision.tiles import PromptTile

FinishReason = Literal["stop", "length", "grammar_failed"]
TransferOutcome = Literal["done", "failed"]
PriorityClass = Literal["high", "normal", "low"]

PRIORITY_CLASSES = get_args(PriorityClass)

LEAST_STEP_SECONDS = 60.0
"""The time that any engine is allowed for a step, in which a kernel may have to be compiled."""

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
    is new, all deadlines move on by the time that took.
    """

    owner: str
    epoch: int
    renewed: list[RetainedRange] = []
    new: list[RetainedRange] = []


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
    prompt: list[int]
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
    """Ask how much of `prompt` would be reused now. The answer is `Cached`."""

    request_id: str
    prompt: list[int]
    salt: bytes
    tiles: list[PromptTile] = []


class Inspect(Struct, frozen=True, tag=True):
    """Ask how full the tiers are. The answer is `Occupancy`."""

    request_id: str


class PurgeOwners(Struct, frozen=True, tag=True):
    """Drop what is kept for each owner from before its epoch."""

    epochs: dict[str, int]


class FetchPages(Struct, frozen=True, tag=True):
    """Another engine asks for cached pages: see `engine.distributed.kv_transfer`."""

    names: list[bytes]
    deadline_ms: int


class Sample(NamedTuple):
    """A token with, if they were asked for, its logprob and the likeliest tokens in its place."""

    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Candidate(Struct, frozen=True):
    """A token, its raw bytes (which may be part of a character) and its log probability.

    The first token of an echoed prompt follows nothing, so it has no log probability.
    """

    token_id: int
    raw: bytes
    logprob: float | None


class TokenLogprobs(Struct, frozen=True):
    chosen: Candidate
    top: list[Candidate]
    text_offset: int

    @staticmethod
    def of(sample: Sample, bytes_of: Callable[[int], bytes], text_offset: int) -> "TokenLogprobs":
        top = [Candidate(token_id, bytes_of(token_id), logprob) for token_id, logprob in sample.top_logprobs]
        return TokenLogprobs(
            Candidate(sample.token_id, bytes_of(sample.token_id), sample.logprob), top, text_offset
        )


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


class Delta(Struct, frozen=True, tag=True):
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


class Failed(Struct, frozen=True, tag=True):
    """The last event of a request that the engine could not take or could not finish."""

    request_id: str
    message: str


class Cached(Struct, frozen=True, tag=True):
    request_id: str
    tokens: int


class TierTokens(Struct, frozen=True):
    device: int
    ram: int
    disk: int


class Load(Struct, frozen=True):
    """An engine's sequences, how many may run at once, and the tokens that it has computed so far."""

    engine_id: str
    running: int
    waiting: int
    capacity: int | None
    prompt_tokens: int
    output_tokens: int = 0


class Occupancy(Struct, frozen=True, tag=True):
    """How full an engine is. Without `has_room` its disk is full or broken, and nothing can be promised."""

    request_id: str
    used: TierTokens
    has_room: bool
    requests: int = 0
    offloaded_bytes_read: int = 0  # since it started, by the device of its own process
    load: Load | None = None


Command = Generate | Encode | Pixels | Allow | Abort | Probe | Inspect | PurgeOwners | FetchPages
Event = (
    PixelsWanted
    | Started
    | PromptLogprobs
    | Delta
    | Encoded
    | Finished
    | Refused
    | Failed
    | Cached
    | Occupancy
)
LAST_EVENTS = (Finished, Refused, Failed, Cached, Occupancy)


class ModelInfo(Struct, frozen=True, tag=True):
    """What a loaded model accepts, and a line for people on how it runs.

    A model with recurrent state resumes only from a snapshot, which takes the room of `snapshot_tokens`.
    An engine whose step takes more than `longest_step_seconds` hangs.
    """

    max_model_len: int
    vocab_size: int
    description: str
    block_size: int
    tier_sizes: TierTokens
    snapshot_tokens: int = 0
    longest_step_seconds: float = LEAST_STEP_SECONDS
    weight_format: str = ""
    kind: ModelKind = "generation"
    dimensions: int = 0  # of an embedding
    takes_images: bool = False

    @property
    def keepable_tokens(self) -> int:
        """The tokens that can be retained. With a disk tier, RAM only holds copies."""
        return self.tier_sizes.disk or self.tier_sizes.ram

    def check(self, prompt: list[int], sampling: SamplingParams) -> None:
        """Raise `InvalidRequestError` unless the model can serve this."""
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param="prompt")
        reply = max(sampling.min_tokens, 1) if sampling.max_tokens is None else sampling.max_tokens
        if len(prompt) + reply > self.max_model_len:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the request "
                f"needs {len(prompt) + reply}: {len(prompt)} for the prompt and {reply} for the reply.",
                param="prompt",
            )
        token_fields = {
            "prompt": prompt,
            "logit_bias": list(sampling.logit_bias),
            "stop_token_ids": sampling.stop_token_ids,
        }
        for name, token_ids in token_fields.items():
            if token_ids and not (min(token_ids) >= 0 and max(token_ids) < self.vocab_size):
                message = f"'{name}' has a token id outside the vocabulary (0 to {self.vocab_size - 1})."
                raise InvalidRequestError(message, param=name)
