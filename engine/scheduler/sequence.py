from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from engine.cache.hashing import HashChain
from engine.cache.kinds.states import RunningState
from engine.cache.transfers import Load, Offer
from engine.grammar.guide import Guide
from engine.messages import Keep, Standing, Transfer
from engine.sampling.plan import SamplingPlan

if TYPE_CHECKING:
    from torch import Tensor


class Guess(NamedTuple):
    """A drafted token, with the drafter's own `confidence`, and the `probabilities` that it was drawn by."""

    token_id: int
    confidence: float
    probabilities: "Tensor | None" = None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One choice of one request. The first `computed` of its tokens are in its caches.

    It has `blocks` while it runs, and `window_blocks` or a `state` too if the model's layers do.
    `keeps` are what is to be kept once its prompt is computed. It `will_be_kept` if any is new.
    `load` is its own while it has blocks, and before that another's which brings what it needs.
    It may borrow from `offer` once, and `transfer` is how that went.
    `running_chunks` are on the device now. If the last yields a token, that is not in `tokens` yet.
    `drafts` are computed after its chunk in the same step, and have not been checked yet.
    """

    request_id: str
    choice: int
    tokens: list[int]
    prompt_length: int
    plan: SamplingPlan
    salt: bytes
    hashes: HashChain
    standing: Standing
    max_length: int
    expected_reuse: int = 0
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    state: RunningState | None = None
    load: Load | None = None
    may_load: bool = True
    offer: Offer | None = None
    transfer: Transfer | None = None
    keeps: Items[Keep] = ()
    will_be_kept: bool = False
    guide: Guide | None = None
    running_chunks: list["Chunk"] = field(default_factory=list)
    drafts: list[Guess] = field(default_factory=list)

    @property
    def scheduled(self) -> int:
        return self.running_chunks[-1].stop if self.running_chunks else self.computed

    @property
    def expected_length(self) -> int:
        return max(len(self.tokens), self.scheduled + 1)

    @property
    def is_decoding(self) -> bool:
        return bool(self.blocks) and self.scheduled >= len(self.tokens) - 1

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def needs_its_tokens(self) -> bool:
        """Whether its next draw depends on the earlier ones by more than the model."""
        return bool(self.guide) or self.plan.has_penalties

    @property
    def sits_out(self) -> bool:
        return bool(self.load or (self.guide and self.guide.is_behind))

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def yields_token(self) -> bool:
        return self.stop >= len(self.sequence.tokens)

    @property
    def output_length(self) -> int:
        """Before the token that it yields."""
        return self.stop - self.sequence.prompt_length


class Sample(NamedTuple):
    token_id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
