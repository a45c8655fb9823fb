"""The request fields that Chat and Completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from engine.sampling.params import LARGEST_COUNT, SamplingParams
from gateway.dialects.openai.unsupported import refuse_unsupported
from gateway.validation import validated

TokenLimit = Annotated[int, Meta(ge=1, le=LARGEST_COUNT)]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class GenerationFields(Struct, frozen=True, kw_only=True):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    prompt_cache_key: Annotated[str, Meta(max_length=1024)] = ""
    n: int = 1
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        """Null is the same as absent, and a number or a truth value may come as a string."""
        refuse_unsupported(body)
        return validated(cls, body, strict=False)

    def sampling(self, *, logprobs: int | None, default_max_tokens: int | None = None) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        translated: dict[str, Any] = {
            "max_tokens": self.max_completion_tokens or self.max_tokens or default_max_tokens,
            "stop": [stop for stop in stops if stop],
            "logprobs": logprobs,
        }
        same = {
            name: getattr(self, name) for name in SamplingParams.__struct_fields__ if name not in translated
        }
        return SamplingParams(**same, **translated)
