"""What every dialect translates to and from."""

from dataclasses import dataclass

from billing.metering.schemas import UsageRecord
from engine.messages import Delta
from engine.sampling.params import SamplingParams
from engine.text.template import Message


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]


Prompt = Conversation | str | list[int]


@dataclass(frozen=True, kw_only=True)
class InferenceRequest:
    """Each prompt gets `sampling.n` choices, which are numbered on from one prompt to the next."""

    route: str
    model: str
    prompts: list[Prompt]
    sampling: SamplingParams
    cache_salt: str = ""


@dataclass(frozen=True)
class Settled:
    """The last event of a reply. Its record is durable.

    The delta that ended the reply is held back until now, so that no client sees an end that is not billed.
    """

    last_delta: Delta
    record: UsageRecord
    reused_tokens: int
