"""The neutral request, which every dialect translates to."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.metering.attribution.names import MOST_TAGS, UNATTRIBUTED, Attribution
from saltgate.billing.prices.tiers import Tier
from saltgate.engine.messages import ModelKind
from saltgate.engine.sampling_params import SamplingParams
from saltgate.gateway.encoding import Encoding
from saltgate.gateway.errors import ApiError
from saltgate.gateway.inference.tiers import WantedTier
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import CacheOptions, Prompt

TAGS_HEADER = "x-saltgate-tags"


class InferenceRequest(Struct, frozen=True, kw_only=True):
    """A request to generate, in which each prompt gets `sampling.n` choices.

    With an `encoding` it generates nothing: its prompts are an encoder's inputs, and have one output
    together.

    If it `fits_context`, a `max_tokens` that the context has no room for is lowered, and not refused. If it
    `may_truncate`, a conversation that is too long loses its oldest turns.
    """

    route: str
    model: str
    prompts: list[Prompt]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    encoding: Encoding | None = None
    caching: CacheOptions = CacheOptions()
    fits_context: bool = False
    may_truncate: bool = False
    tier: WantedTier = "auto"
    attribution: Attribution = UNATTRIBUTED
    omissions: Omissions = field(default_factory=Omissions)

    def with_tags(self, tags: tuple[str, ...]) -> Self:
        """The same request with the tags of its header after its own, as far as there is room."""
        joined = tuple(dict.fromkeys(self.attribution.tags + tags))
        if len(joined) > MOST_TAGS:
            self.omissions.add(TAGS_HEADER, f"Only a request's first {MOST_TAGS} tags are recorded.")
        return replace(self, attribution=replace(self.attribution, tags=joined[:MOST_TAGS]))

    @property
    def paid_tier(self) -> Tier:
        """The tier that it pays for, unless a reservation covers it."""
        return "default" if self.tier == "auto" else self.tier

    @property
    def choice_count(self) -> int:
        return 1 if self.encoding else len(self.prompts) * self.sampling.n

    @property
    def kind(self) -> ModelKind:
        """The kind of model that can serve it."""
        return self.encoding.kind if self.encoding else "generation"

    @property
    def max_tokens(self) -> int | None:
        return 0 if self.encoding else self.sampling.max_tokens


class Origin(Struct, frozen=True):
    """Who sends a request, and what its headers say in every dialect.

    With an `objection` it does not run, but still gets the reply that its idempotency key had earlier.
    """

    caller: Caller
    idempotency_key: str | None
    trace_headers: Mapping[str, str]
    is_batch: bool = False
    objection: ApiError | None = None
    tags: tuple[str, ...] = ()
