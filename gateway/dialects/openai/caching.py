"""Chat's cache markers: OpenAI's own, and `cache_control` as clients of other gateways send it."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from engine.text.places import Place
from gateway.backends.interface import CacheMarker
from gateway.errors import invalid
from gateway.inference.request import CacheOptions

_OPENAI_TTL = "30m"
_CACHE_CONTROL_TTL = "5m"
_TTL_PARAM = "prompt_cache_options.ttl"
PREWARM_PARAM = "prompt_cache_options.prewarm"


class PromptCacheOptions(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["implicit", "explicit"] | None = None
    ttl: str | None = None
    prewarm: bool | None = None

    def neutral(self, salt: str, key: str) -> CacheOptions:
        return CacheOptions(
            salt=salt,
            key=key,
            implicit=self.mode != "explicit",
            default_ttl=None if self.ttl is None else (self.ttl, _TTL_PARAM),
            prewarm=PREWARM_PARAM if self.prewarm else None,
        )

    def completed(self, marked: list[CacheMarker]) -> list[CacheMarker]:
        """Two markers in one place are one. A `ttl` with none to apply to is for the whole prompt."""
        by_place: dict[Place | None, CacheMarker] = {}
        for marker in marked:
            if (first := by_place.setdefault(marker.place, marker)).ttl != marker.ttl:
                message = f"'{marker.param}' and '{first.param}' mark one place, with different TTLs."
                message += f" They are {marker.ttl[:20]} and {first.ttl[:20]}; keep one."
                raise invalid(marker.param, message)
        markers = list(by_place.values())
        if not markers and self.ttl is not None and self.mode != "explicit":
            return [CacheMarker(None, self.ttl, _TTL_PARAM)]
        return markers


class PromptCacheBreakpoint(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["explicit"] | None = None
    ttl: str | None = None


class CacheControl(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["ephemeral"] | None = None
    ttl: str | None = None


class Markable(Struct, frozen=True, kw_only=True):
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    def markers(self, place: Place, path: str, options: PromptCacheOptions) -> Iterator[CacheMarker]:
        return markers_at(place, f"{path}.", options, self.prompt_cache_breakpoint, self.cache_control)


def markers_at(
    place: Place,
    path: str,
    options: PromptCacheOptions,
    openai: PromptCacheBreakpoint | None,
    control: CacheControl | None,
) -> Iterator[CacheMarker]:
    for name, given, usual_ttl in (
        ("prompt_cache_breakpoint", openai, _OPENAI_TTL),
        ("cache_control", control, _CACHE_CONTROL_TTL),
    ):
        if given is not None:
            ttl = next(one for one in (given.ttl, options.ttl, usual_ttl) if one is not None)
            yield CacheMarker(place, ttl, f"{path}{name}")
