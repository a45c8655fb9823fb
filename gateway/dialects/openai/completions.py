from typing import Annotated, Any, ClassVar

import msgspec

from saltgate.engine.messages import TokenLogprobs
from saltgate.engine.sampling_params import LARGEST_COUNT, MAX_CHOICES
from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import PartKind
from saltgate.gateway.backends.output import Output
from saltgate.gateway.dialects.openai.fields import GenerationFields
from saltgate.gateway.dialects.openai.response import finish_reason_of, token_text
from saltgate.gateway.dialects.tiers import WANTED_TIERS
from saltgate.gateway.errors import invalid, unsupported
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Prompt

DEFAULT_MAX_TOKENS = 16

_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "thinking", "reasoning")


class CompletionCall(GenerationFields, frozen=True, kw_only=True):
    """A body of `/v1/completions`, and the shape of its answer."""

    response_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"
    texts: ClassVar[tuple[PartKind, ...]] = ("text",)

    prompt: str | list[Any]
    max_tokens: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)] | None = None  # 0 is allowed with `echo`
    echo: bool = False
    logprobs: int | bool = False
    top_logprobs: int = 0
    prompt_cache_options: Any = None
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None

    def to_request(self) -> InferenceRequest:
        if self.top_logprobs:
            raise unsupported("top_logprobs", "'top_logprobs' (on this route 'logprobs' is the number)")
        for name in ("prompt_cache_options", "prompt_cache_breakpoint", "cache_control"):
            if getattr(self, name):
                raise unsupported(name, f"'{name}' (leases are bought for conversations)")
        if (reasoning := self.reasoning_settings()).thinking or reasoning.template_options:
            name = next(name for name in _TEMPLATE_FIELDS if getattr(self, name))
            raise unsupported(name, f"'{name}' (no chat template is run on this route)")
        sampling = self.choices_sampling(
            logprobs=None if self.logprobs is False else int(self.logprobs),
            default_max_tokens=max(DEFAULT_MAX_TOKENS, self.min_tokens),
            echo=self.echo,
        )
        return InferenceRequest(
            route="/v1/completions",
            model=self.model,
            prompts=self._prompts(),
            sampling=sampling,
            caching=self.salted(),
            tier=WANTED_TIERS[self.service_tier],
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def opening(self, index: int) -> Json | None:
        return None

    def streamed(self, output: Output) -> Json:
        return {
            "index": output.choice,
            "text": output.text,
            "logprobs": None if self.logprobs is False else _logprobs(output.logprobs),
            "finish_reason": finish_reason_of(output),
        }

    whole = streamed

    def _prompts(self) -> list[Prompt]:
        is_batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if is_batch else [self.prompt]
        if len(prompts) > 1 and len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"The number of prompts times 'n' may be at most {MAX_CHOICES}.")
        try:
            return list(msgspec.convert(prompts, list[str | list[int]]))
        except msgspec.ValidationError:
            message = "'prompt' must be text, a list of token ids, or a list of either."
            raise invalid("prompt", message) from None


def _logprobs(tokens: list[TokenLogprobs]) -> Json:
    return {
        "tokens": [token_text(token.chosen) for token in tokens],
        "token_logprobs": [token.chosen.logprob for token in tokens],
        "top_logprobs": [_top_logprobs(token) for token in tokens],
        "text_offset": [token.text_offset for token in tokens],
    }


def _top_logprobs(token: TokenLogprobs) -> Json | None:
    if token.chosen.logprob is None:
        return None
    return {token_text(one): one.logprob for one in (*token.top, token.chosen)}
