"""What every dialect translates to and from."""

from collections.abc import Mapping
from dataclasses import dataclass

from billing.accounts.schemas import Caller
from billing.metering.schemas import UsageRecord
from engine.messages import Delta
from engine.sampling.params import SamplingParams
from gateway.backends.interface import Prompt


@dataclass(frozen=True, kw_only=True)
class InferenceRequest:
    """Each prompt gets `sampling.n` choices, which are numbered on from one prompt to the next."""

    route: str
    model: str
    prompts: list[Prompt]
    sampling: SamplingParams
    cache_salt: str = ""

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.sampling.n


@dataclass(frozen=True)
class Origin:
    """Who sends a request, and what its headers say in every dialect."""

    caller: Caller
    idempotency_key: str | None
    trace_headers: Mapping[str, str]


@dataclass(frozen=True)
class Settled:
    """The last event of a reply. Its record is durable.

    The delta that ended the reply is held back until now, so that no client sees an end that is not billed.
    """

    last_delta: Delta
    record: UsageRecord
    reused_tokens: int
