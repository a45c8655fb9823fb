"""The part of a request that needs the tokenizer. Callers do it, so that it holds up no step."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.core.echo import Echo
from saltgate.engine.messages import Generate
from saltgate.engine.sampling_params import ReasoningState, SamplingParams
from saltgate.engine.text import reasoning
from saltgate.engine.text.bad_words import spellings_of
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.tokenizer import Tokenizer


class Preparation(Struct, frozen=True):
    """What the sampling settings come to for one prompt."""

    bad_words: list[list[int]] = []
    reasoning: ReasoningState = "possible"
    echo: Echo | None = None

    @property
    def is_scored(self) -> bool:
        """Whether the prompt gets logprobs. The cache has no logits, so none of it is then reused."""
        return bool(self.echo and self.echo.is_scored)

    def applied_to(self, request: Generate) -> Generate:
        """The request as an engine takes it: with each setting once, in the form that the engine reads."""
        if (sampling := request.sampling).bad_words or sampling.constraint:
            sampling = replace(sampling, bad_words=[], constraint=None)
        return replace(request, sampling=sampling, bad_words=self.bad_words, reasoning=self.reasoning)


class Preparer:
    """Prepares the prompts of one request. Raises `InvalidRequestError` for settings it cannot serve."""

    def __init__(self, sampling: SamplingParams, tokenizer: Tokenizer) -> None:
        self._sampling = sampling
        self._tokenizer = tokenizer
        self._bad_words = spellings_of(sampling.bad_words, tokenizer)

    def prepare(self, token_ids: Sequence[int], text: str | None, layout: ReplyLayout | None) -> Preparation:
        """A prompt that was given as text has its `text`, and a chat has the `layout` of its reply."""
        sampling, tokenizer = self._sampling, self._tokenizer
        state: ReasoningState = "over"
        if layout:
            state = reasoning.state_in(layout)
        elif sampling.reasoning_budget is not None and not sampling.constraint:  # which leaves no room for it
            state = reasoning.state_after(list(token_ids), tokenizer)
        echo = (
            Echo(list(token_ids), text, tokenizer, is_scored=sampling.scores_prompt)
            if sampling.echo
            else None
        )
        return Preparation(self._bad_words, state, echo)
