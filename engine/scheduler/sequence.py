"""A sequence, and what a step takes from it and gives to it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from saltgate.engine.cache.sequence import CachedSequence
from saltgate.engine.grammar.matcher import GrammarMatcher
from saltgate.engine.messages import Sample, SchedulingParams, TransferOutcome
from saltgate.engine.scheduler.images import SequenceImages
from saltgate.engine.scheduler.sampling_plan import SamplingPlan
from saltgate.engine.text.bad_words import BadWords
from saltgate.engine.text.reasoning import ReasoningBudget

if TYPE_CHECKING:
    from torch import Tensor

MOST_DRAFTS = 11


class DraftToken(NamedTuple):
    """A drafted token, with the drafter's own `confidence`, and the `probabilities` that it was drawn by."""

    token_id: int
    confidence: float
    probabilities: "Tensor | None" = None
    source: int = 0  # which of the speculator's drafters made it


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(CachedSequence):
    """One choice of one request."""

    request_id: str
    choice: int
    plan: SamplingPlan
    salt: bytes
    scheduling: SchedulingParams
    max_length: int
    expected_reuse: int = 0
    last_step: int = 0  # the number of the last step that it was in
    transfer: TransferOutcome | None = None  # how its fetch from a peer went
    matcher: GrammarMatcher | None = None
    bad_words: BadWords | None = None
    reasoning: ReasoningBudget | None = None
    images: SequenceImages | None = None
    drafts: list[DraftToken] = field(default_factory=list)  # computed after its chunk, and not yet verified

    @property
    def is_decoding(self) -> bool:
        return bool(self.blocks) and self.scheduled >= len(self.tokens) - 1

    def work_after(self, offset: int) -> int:
        """Its tokens from `offset` on, and as many more as encoding its images is worth."""
        return len(self.tokens) - offset + (self.images.cost_after(offset) if self.images else 0)

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def draft_ids(self) -> list[int]:
        return [draft.token_id for draft in self.drafts]

    @property
    def is_stalled(self) -> bool:
        """Whether it must sit out a step: for pages, pixels, a mask, or a running step without a draw."""
        if self.images and self.images.awaits_pixels:
            return True
        if self.matcher and self.matcher.missed:
            return bool(self.load) or self.matcher.is_behind or self.scheduled >= len(self.tokens)
        return bool(self.load)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class TokenChunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def is_current(self) -> bool:
        """Whether it is the next of its sequence to leave the device. It is not if that was removed since."""
        running = self.sequence.running_chunks
        return bool(running) and running[0] is self

    @property
    def is_dropped(self) -> bool:
        """Whether its sequence was removed after its step began."""
        return all(one is not self for one in self.sequence.running_chunks)

    @property
    def yields_token(self) -> bool:
        return self.stop >= len(self.sequence.tokens)

    @property
    def output_length(self) -> int:
        """The length of the reply before the token that this chunk yields."""
        return self.stop - self.sequence.prompt_length

    @property
    def scored(self) -> range:
        """Its positions whose logits are wanted for the logprob of the prompt's next token."""
        if not (unscored := self.sequence.unscored):
            return unscored
        return range(max(self.start, unscored.start), min(self.stop, unscored.stop))

    @property
    def logit_rows(self) -> int:
        return self.yields_token + len(self.scored)


BROKEN = Sample(-1)
"""The sample from logits that are NaN or infinite."""
