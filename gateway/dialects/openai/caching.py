"""OpenAI's cache markers, and `cache_control` as clients of other gateways send it."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct

from saltgate.gateway.dialects.anthropic.content import CacheControl
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import SamplingFields
from saltgate.gateway.prompts import CacheOptions

PREWARM_PARAM = "prompt_cache_options.prewarm"

_OPENAI_TTL = "30m"
_TTL_PARAM = "prompt_cache_options.ttl"


class PromptCacheBreakpoint(Struct, frozen=True):
    mode: Literal["explicit"] | None = None
    ttl: str | None = None


class PromptCacheOptions(Struct, frozen=True):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: str | None = None
    prewarm: bool | None = None

    def neutral(self, fields: SamplingFields) -> CacheOptions:
        return CacheOptions(
            salt=fields.cache_salt,
            key=fields.prompt_cache_key,
            implicit=self.mode != "explicit",
            default_ttl=None if self.ttl is None else (self.ttl, _TTL_PARAM),
            prewarm=PREWARM_PARAM if self.prewarm else None,
        )

    def mark(self, builder: ConversationBuilder, marked: "Marked", path: str) -> None:
        """Puts a marker after all that the builder has, if `marked` asks for one."""
        if marked.prompt_cache_breakpoint is None and marked.cache_control is None:
            return
        for name, usual_ttl in (
            ("prompt_cache_breakpoint", _OPENAI_TTL),
            ("cache_control", CacheControl.USUAL_TTL),
        ):
            if (given := getattr(marked, name)) is not None:
                ttl = next(one for one in (given.ttl, self.ttl, usual_ttl) if one is not None)
                builder.mark(ttl, f"{path}.{name}".lstrip("."))

    def mark_request(self, builder: ConversationBuilder, request: "Marked") -> None:
        """Applies the request's own marker. A `ttl` with no marker to apply to is for the whole prompt."""
        self.mark(builder, request, "")
        if not builder.has_markers and self.ttl is not None and self.mode != "explicit":
            builder.mark_whole_prompt(self.ttl, _TTL_PARAM)


class Marked(Protocol):
    @property
    def prompt_cache_breakpoint(self) -> PromptCacheBreakpoint | None: ...
    @property
    def cache_control(self) -> CacheControl | None: ...


class Markable(Struct, frozen=True, kw_only=True):
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None


def allowing_no_tokens(body: Mapping[str, Any], *limits: str) -> Mapping[str, Any]:
    """Lets a prewarm have 0 in one of the `limits`, which no other request may."""
    if isinstance(options := body.get("prompt_cache_options"), dict) and options.get("prewarm") is True:
        return {**body, **{name: None for name in limits if body.get(name) == 0}}
    return body
