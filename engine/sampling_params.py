"""A request's sampling settings, and their limits."""

from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct

from saltgate.engine.errors import InvalidRequestError

MAX_CHOICES = 64
MAX_STOPS = 256
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
LARGEST_COUNT = 2**31 - 1

ReasoningState = Literal["possible", "open", "over"]
"""A reply may yet begin with reasoning, is in the middle of it, or has no more."""

RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, LARGEST_COUNT),
    "min_tokens": (0, LARGEST_COUNT),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, LARGEST_COUNT),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "reasoning_budget": (0, LARGEST_COUNT),
}
_MOST_ENTRIES = {
    "stop": MAX_STOPS,
    "stop_token_ids": MAX_STOPS,
    "logit_bias": MAX_LOGIT_BIASES,
    "bad_words": MAX_BAD_WORDS,
}
_LONGEST_STRINGS = {"stop": MAX_STOP_LENGTH, "bad_words": MAX_BAD_WORD_LENGTH}
_numbers_of, _collections_of = attrgetter(*RANGES), attrgetter(*_MOST_ENTRIES)


class OutputConstraint(Struct, frozen=True):
    """The form that a reply must have, as the request's field `param` gave it.

    `value` is a JSON schema, a regular expression, a list of strings, or a grammar in Lark or GBNF.
    """

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str = "constraint"


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to continue a prompt.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is `None`, the checkpoint's
    generation config decides. With no `max_tokens` a reply may fill the context. `logprobs` is the number
    of alternatives to report beside each token; `None` reports nothing. With `echo` the reply begins with
    the prompt. Reasoning is made to end after `reasoning_budget` tokens.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = None
    echo: bool = False
    bad_words: list[str] = []
    reasoning_budget: int | None = None
    constraint: OutputConstraint | None = None

    def __post_init__(self) -> None:
        for name, value in zip(RANGES, _numbers_of(self), strict=True):
            if value is not None:
                low, high = RANGES[name]
                if not low <= value <= high:
                    raise _invalid(name, f"must be between {low} and {high}, not {value}")
        if _collections_of(self) != ([], [], {}, []):
            self._check_collections()
        if self.max_tokens == 0 and not self.echo:
            raise _invalid("max_tokens", "must be at least 1, or 0 with 'echo'")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _invalid("min_tokens", f"must not exceed 'max_tokens' ({self.max_tokens})")

    def _check_collections(self) -> None:
        for name, most in _MOST_ENTRIES.items():
            if isinstance(getattr(self, name), str):
                raise _invalid(name, "must be a collection, not a string")
            if len(getattr(self, name)) > most:
                raise _invalid(name, f"may have at most {most} entries")
        for name, longest in _LONGEST_STRINGS.items():
            if (strings := getattr(self, name)) and not all(0 < len(one) <= longest for one in strings):
                raise _invalid(name, f"takes strings of 1 to {longest} characters")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise _invalid("logit_bias", "takes values between -100 and 100")

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's own tokens get logprobs."""
        return self.echo and self.logprobs is not None

    def check_for_grammar(self) -> None:
        """Raises `InvalidRequestError` for a setting that decides where the reply ends, as a grammar does."""
        for name in ("ignore_eos", "min_tokens", "stop_token_ids"):
            if getattr(self, name):
                raise _invalid(name, "cannot go with tools or a format, which end the reply")


def _invalid(name: str, rule: str) -> InvalidRequestError:
    return InvalidRequestError(f"'{name}' {rule}.", param=name)
