"""The request fields that every dialect takes, whether or not its own API has them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from msgspec import Meta, Struct

from saltgate.engine.sampling_params import (
    LARGEST_COUNT,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    OutputConstraint,
    SamplingParams,
)
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.unsupported import refuse_unsupported
from saltgate.gateway.errors import ApiError, invalid, missing_parameter
from saltgate.gateway.http.bodies import parse_object
from saltgate.gateway.validation import validated

T = TypeVar("T")

MAX_MESSAGES = 10_000

TokenLimit = Annotated[int, Meta(ge=1, le=LARGEST_COUNT)]
StopStrings = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]], Meta(max_length=MAX_STOPS)
]
CacheName = Annotated[str, Meta(max_length=1024)]
_Choices = Annotated[list[str], Meta(min_length=1)]

_CONSTRAINT_KINDS: tuple[Literal["json", "regex", "choice", "grammar"], ...] = (
    "json",
    "regex",
    "choice",
    "grammar",
)


class Body(Struct, frozen=True, kw_only=True):
    @classmethod
    def parse(cls, body: Mapping[str, Any], at: str = "") -> Self:
        """Validates a body. Null is the same as absent, and a number or a truth value may be a string."""
        refuse_unsupported(body, cls.__struct_encode_fields__, at)
        return validated(cls, body, strict=False, at=at)


class StructuredOutputs(Struct, frozen=True):
    """vLLM's constraints on a reply. The `guided_` fields are their older names."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class SamplingFields(Body, frozen=True, kw_only=True):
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
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def sampling(self, **translated: Any) -> SamplingParams:
        """The sampling fields, with those that the dialect has `translated` from names of its own."""
        same = {name: getattr(self, name) for name in _SAME_NAMES}
        return SamplingParams(**same | translated, constraint=self.constraint())

    def constraint(self) -> OutputConstraint | None:
        given = self.structured_outputs
        any_object = {"type": "object"} if given.json_object else None
        found = [OutputConstraint("json", any_object, "structured_outputs.json_object")] if any_object else []
        for kind in _CONSTRAINT_KINDS:
            for param, value in (
                (f"structured_outputs.{kind}", getattr(given, kind)),
                (f"guided_{kind}", getattr(self, f"guided_{kind}")),
            ):
                if kind == "json" and isinstance(value, str):
                    value = embedded_object(value.encode(), param)
                if value is not None:
                    found.append(OutputConstraint(kind, value, param))
        if len(found) > 1:
            raise invalid(found[1].param, f"'{found[1].param}' cannot go with '{found[0].param}'; keep one.")
        return found[0] if found else None

    def prewarming(self, param: str, n: int = 1) -> SamplingParams:
        if n > 1 or self.min_tokens:
            raise invalid(param, f"'{param}' generates nothing, so it takes no 'n' or 'min_tokens'.")
        return SamplingParams(max_tokens=1)


_SAME_NAMES = [name for name in SamplingFields.__struct_fields__ if name in SamplingParams.__struct_fields__]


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
