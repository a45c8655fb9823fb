"""The request fields that Chat and Completions share."""

from msgspec import Struct, field

from saltgate.engine.sampling_params import SamplingParams
from saltgate.gateway.dialects.fields import TokenLimit
from saltgate.gateway.dialects.reasoning import ReasoningFields
from saltgate.gateway.dialects.tiers import TierName


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class GenerationFields(ReasoningFields, frozen=True, kw_only=True):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    service_tier: TierName = "auto"
    n: int = 1
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: str | list[str] = field(default_factory=list)

    def choices_sampling(
        self, *, logprobs: int | None, default_max_tokens: int | None = None, echo: bool = False
    ) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.sampling(
            n=self.n,
            max_tokens=default_max_tokens if max_tokens is None else max_tokens,
            stop=[stop for stop in stops if stop],
            logprobs=logprobs,
            echo=echo,
        )
