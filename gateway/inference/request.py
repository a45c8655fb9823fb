"""What every dialect translates to and from."""

from collections.abc import Mapping
from dataclasses import dataclass

from billing.accounts.schemas import Caller
from billing.metering.schemas import UsageRecord
from engine.sampling.params import SamplingParams
from gateway.backends.interface import Conversation, Prompt
from gateway.backends.output import Output
from gateway.errors import ApiError
from gateway.inference.tiers import WantedTier


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """`salt` and `key` each divide the tenant's cache.

    `default_ttl` is a TTL that must be on sale even if no marker takes it, and its field. `prewarm` is the
    field that asks for the prompt to be written and for nothing to be generated.
    """

    salt: str = ""
    key: str = ""
    implicit: bool = False
    default_ttl: tuple[str, str] | None = None
    prewarm: str | None = None


@dataclass(frozen=True, kw_only=True)
class InferenceRequest:
    """Each prompt gets `sampling.n` choices, which are numbered on from one prompt to the next.

    If it `fits_context`, a `max_tokens` that the context has no room for is lowered, and not refused.
    """

    route: str
    model: str
    prompts: list[Prompt]
    sampling: SamplingParams
    caching: CacheOptions = CacheOptions()
    fits_context: bool = False
    tier: WantedTier = "auto"

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.sampling.n

    @property
    def first_cache_param(self) -> str | None:
        """The first field that asks for a lease."""
        chats = (prompt for prompt in self.prompts if isinstance(prompt, Conversation))
        return next((marker.param for chat in chats for marker in chat.markers), self.caching.prewarm)


@dataclass(frozen=True)
class Origin:
    """Who sends a request, and what its headers say in every dialect.

    With an `objection` it does not run, but still gets the reply that its idempotency key had earlier.
    """

    caller: Caller
    idempotency_key: str | None
    trace_headers: Mapping[str, str]
    is_batch: bool = False
    objection: ApiError | None = None


@dataclass(frozen=True)
class Settled:
    """The last event of a reply. Its record is durable.

    The output that ended the reply is held back until now, so that no client sees an end that is not billed.
    """

    last_output: Output
    record: UsageRecord
