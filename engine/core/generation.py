"""One request in flight."""

from collections.abc import Callable
from dataclasses import dataclass, field

from saltgate.engine.cache.retention import RetentionTracker
from saltgate.engine.core.choice import ChoiceWriter
from saltgate.engine.grammar.matcher import GrammarMatcher
from saltgate.engine.messages import Allowance, Finished, Generate
from saltgate.engine.scheduler.sampling_plan import SamplingPlan
from saltgate.engine.text.bad_words import BadWords


@dataclass(slots=True)
class Generation:
    """A request and its counts. The scheduler has each choice that has not ended and is not `paused`."""

    request: Generate
    plan: SamplingPlan
    allowance: Allowance | None
    new_matcher: Callable[[], GrammarMatcher] | None
    bad_words: BadWords | None
    is_purged: bool = False  # its owner's cache, since it came
    choices: dict[int, ChoiceWriter] = field(default_factory=dict)
    paused: set[int] = field(default_factory=set)
    retention: RetentionTracker | None = None
    started: bool = False
    is_prefilled: bool = False
    reused_tokens: int = 0
    prefilled_tokens: int = 0  # the most that ever had KV, so that preemption does not count twice
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def finished(self, *, aborted: bool) -> Finished:
        return Finished(
            request_id=self.request.request_id,
            reused_tokens=self.reused_tokens,
            computed_prompt_tokens=self.prefilled_tokens - self.reused_tokens,
            output_tokens=self.output_tokens,
            aborted=aborted,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )
