"""The request fields that every dialect takes, whether or not its own API has them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from msgspec import Meta, Struct

from saltgate.billing.metering.attribution.names import UNATTRIBUTED, Attribution
from saltgate.engine.sampling_params import (
    LARGEST_COUNT,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    OutputConstraint,
    SamplingParams,
)
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.attribution import name_in
from saltgate.gateway.dialects.unknown import known_part
from saltgate.gateway.errors import ApiError, conflicting, invalid, missing_parameter
from saltgate.gateway.http.bodies import parse_object
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import CacheOptions
from saltgate.gateway.validation import validated

T = TypeVar("T")

MAX_MESSAGES = 10_000

TokenLimit = Annotated[int, Meta(ge=1, le=LARGEST_COUNT)]
StopStrings = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]], Meta(max_length=MAX_STOPS)
]
CacheName = Annotated[str, Meta(max_length=1024)]
_Choices = Annotated[list[str], Meta(min_length=1)]
_ConstraintKind = Literal["json", "regex", "choice", "grammar"]


class Body(Struct, frozen=True, kw_only=True, dict=True):
    HAS_SETTINGS: ClassVar[bool] = True

    @classmethod
    def parse(cls, body: Mapping[str, Any], at: str = "", omissions: Omissions | None = None) -> Self:
        """Validates a body. Null is the same as absent, and a number or a truth value may be a string.

        One that stands inside another, `at` some field, shares that one's `omissions`.
        """
        omissions = omissions or Omissions()
        parsed = validated(cls, known_part(cls.prepared(body), cls, omissions, at), strict=False, at=at)
        vars(parsed)["omissions"] = omissions
        return parsed

    @classmethod
    def prepared(cls, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """A route's chance to rewrite a body before it is validated."""
        return body

    @cached_property
    def omissions(self) -> Omissions:
        return Omissions()


class AttributedBody(Body, frozen=True, kw_only=True):
    """A body that may name its end user. `safety_identifier` is OpenAI's newer field, and goes first."""

    user: Any = None
    safety_identifier: Any = None

    def attribution(self) -> Attribution:
        if self.user is None and self.safety_identifier is None:
            return UNATTRIBUTED
        names = []
        for param in ("safety_identifier", "user"):
            self.omissions.add_recorded(param, value := getattr(self, param))
            names.append(name_in(value, param, self.omissions))
        return Attribution(names[0] or names[1])


class StructuredOutputs(Struct, frozen=True):
    """vLLM's constraints on a reply. The `guided_` fields are their older names."""

    HAS_SETTINGS: ClassVar[bool] = True

    json: Json | str | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def constraints(self, prefix: str) -> Iterator[OutputConstraint]:
        for kind in get_args(_ConstraintKind):
            if (value := getattr(self, kind)) is not None:
                is_text = kind == "json" and isinstance(value, str)
                value = embedded_object(value.encode(), prefix + kind) if is_text else value
                yield OutputConstraint(kind, value, prefix + kind)
        if self.json_object:
            yield OutputConstraint("json", {"type": "object"}, f"{prefix}json_object")


_UNCONSTRAINED = StructuredOutputs()


class SamplingFields(AttributedBody, frozen=True, kw_only=True):
    cache_salt: CacheName = ""
    prompt_cache_key: CacheName = ""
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
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    bad_words: list[str] = []
    structured_outputs: StructuredOutputs = _UNCONSTRAINED
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def salted(self) -> CacheOptions:
        """The options that only divide the tenant's cache."""
        return CacheOptions(salt=self.cache_salt, key=self.prompt_cache_key)

    def sampling(self, **translated: Any) -> SamplingParams:
        """The sampling fields, with those that the dialect has `translated` from names of its own."""
        same = dict(zip(_SAME_NAMES, _same_values(self), strict=True))
        return SamplingParams(**same | translated, constraint=self.constraint())

    def constraint(self) -> OutputConstraint | None:
        older = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        if self.structured_outputs is _UNCONSTRAINED and older == (None, None, None, None):
            return None
        guided = StructuredOutputs(*older)
        found = [*self.structured_outputs.constraints("structured_outputs."), *guided.constraints("guided_")]
        if len(found) > 1:
            raise conflicting(found[1].param, found[0].param)
        return found[0] if found else None

    def prewarming(self, param: str, n: int = 1) -> SamplingParams:
        if n > 1 or self.min_tokens:
            raise invalid(param, f"'{param}' generates nothing, so it takes no 'n' or 'min_tokens'.")
        return SamplingParams(max_tokens=1)


_SAME_NAMES = [name for name in SamplingFields.__struct_fields__ if name in SamplingParams.__struct_fields__]
_same_values = attrgetter(*_SAME_NAMES)


def required(value: T | None, param: str) -> T:
    """Refuses a missing value, for a field that only some types of item need."""
    if value is None:
        raise missing_parameter(param)
    return value


def embedded_object(text: bytes, param: str) -> Json:
    try:
        return parse_object(text)
    except ApiError as error:
        raise invalid(param, str(error).replace("The request body", f"'{param}'")) from None
