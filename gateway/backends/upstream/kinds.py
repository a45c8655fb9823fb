"""The kinds of server that speak OpenAI's API, and where each departs from it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from saltgate.billing.models.upstreams import KindName
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Json
from saltgate.gateway.images import GIF, JPEG, PNG, WEBP

CacheBehaviour = Literal["salted", "shared", "unknown"]


def _as_structured_outputs(constraint: OutputConstraint) -> Json:
    """vLLM has read only the `guided_` fields, then only `structured_outputs`, and it ignores the other."""
    older = (
        {name: constraint.value}
        if (name := constraint.param.rpartition(".")[2]).startswith("guided_")
        else {}
    )
    return {"structured_outputs": {constraint.kind: constraint.value}, **older}


def _for_sglang(constraint: OutputConstraint) -> Json:
    match constraint.kind:
        case "json":
            return {"json_schema": json.dumps(constraint.value)}
        case "grammar":
            return {"ebnf": constraint.value}
        case "choice":
            return {"regex": f"({'|'.join(map(re.escape, constraint.value))})"}
    return {"regex": constraint.value}


def _for_llama_cpp(constraint: OutputConstraint) -> Json:
    """A caller's own grammar is not passed on, since one can make the server abort."""
    match constraint.kind:
        case "json":
            return {"json_schema": constraint.value}
        case "choice":
            choices = ("".join(f"\\U{ord(letter):08x}" for letter in one) for one in constraint.value)
            return {"grammar": "root ::= " + " | ".join(f'"{one}"' for one in choices)}
    return {}


@dataclass(frozen=True, kw_only=True)
class ServerKind:
    """Fields go by vLLM's names here.

    `lacks` are the fields that the server would ignore or refuse, and `renames` those that it spells
    otherwise. `constrain` gives its fields for a constraint, or none if it has no such thing. `passed_fields`
    are further ones that it takes, and that change neither its counts nor its cache. `cache` is what to
    assume of that if a probe sees nothing.
    """

    name: KindName
    lacks: frozenset[str] = frozenset()
    renames: Mapping[str, str] = field(default_factory=dict)
    constrain: Callable[[OutputConstraint], Json] = lambda _: {}
    passed_fields: tuple[str, ...] = ()
    cache: CacheBehaviour = "shared"
    most_stops: int = 4
    names_tools: bool = True  # `tool_choice` may be an object
    calls_in_parallel: bool | None = True  # unless told otherwise; `None` if it depends on the model
    continues_unasked: bool = False  # from a last message of the assistant's
    reads_effort_in_template: bool = False
    top_k_off: int = -1
    limit_field: str = "max_tokens"  # of a chat
    reasoning_field: str | None = "reasoning_content"  # of a message that is sent back
    usage_fields: Json = field(default_factory=dict)  # they ask for usage with each event
    has_slots: bool = False  # a request can choose one, and turn the cache off
    counts_own_warm_up: bool = False  # with several choices, it may report any prompt as cached
    truncates_prompts: bool = False
    image_types: frozenset[str] = frozenset((PNG, JPEG))
    turns_images: bool = False  # as their EXIF says
    reads_detail: bool = True  # of an image


_EXTENSIONS = frozenset(
    ("cache_salt", "continuous_usage_stats", "chat_template_kwargs", "thinking_token_budget")
)
_BEYOND_OPENAI = _EXTENSIONS | {
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "bad_words",
    "continue_final_message",
}
_ALL_IMAGE_TYPES = frozenset((PNG, JPEG, WEBP, GIF))
_LOCAL_SAMPLERS = frozenset(("top_k", "min_p", "repetition_penalty"))

KINDS: dict[KindName, ServerKind] = {
    kind.name: kind
    for kind in (
        ServerKind(
            name="vllm",
            constrain=_as_structured_outputs,
            passed_fields=("allowed_token_ids", "include_stop_str_in_output", "skip_special_tokens"),
            cache="salted",
            image_types=_ALL_IMAGE_TYPES,
            reads_detail=False,
        ),
        ServerKind(
            name="sglang",
            lacks=frozenset(("bad_words", "thinking_token_budget")),
            constrain=_for_sglang,
            passed_fields=("regex", "ebnf", "no_stop_trim", "skip_special_tokens"),
            cache="salted",
            most_stops=32,
            image_types=_ALL_IMAGE_TYPES,
            reads_detail=False,
            counts_own_warm_up=True,
        ),
        ServerKind(
            name="llama.cpp",
            lacks=frozenset(
                ("cache_salt", "continuous_usage_stats", "min_tokens", "stop_token_ids", "bad_words", "echo")
            ),
            renames={
                "repetition_penalty": "repeat_penalty",
                "thinking_token_budget": "thinking_budget_tokens",
            },
            constrain=_for_llama_cpp,
            passed_fields=(
                *("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
                *("dynatemp_range", "dynatemp_exponent", "dry_multiplier", "dry_base"),
            ),
            most_stops=64,
            names_tools=False,
            calls_in_parallel=None,
            reads_effort_in_template=True,
            top_k_off=0,
            usage_fields={"timings_per_token": True},
            has_slots=True,
            reads_detail=False,
        ),
        ServerKind(
            name="ollama",
            lacks=_BEYOND_OPENAI
            | _LOCAL_SAMPLERS
            | {"n", "logit_bias", "echo", "tool_choice", "parallel_tool_calls"},
            most_stops=64,
            reasoning_field="reasoning",
            continues_unasked=True,
            truncates_prompts=True,
            reads_detail=False,
        ),
        ServerKind(
            name="openai",
            lacks=_BEYOND_OPENAI | _LOCAL_SAMPLERS,
            passed_fields=("verbosity",),
            limit_field="max_completion_tokens",
            reasoning_field=None,
            image_types=_ALL_IMAGE_TYPES - {GIF},  # it refuses one that moves
        ),
        ServerKind(
            name="openrouter",
            lacks=_BEYOND_OPENAI | {"n", "echo"},
            passed_fields=("top_a", "verbosity"),
            continues_unasked=True,
            top_k_off=0,
            reasoning_field="reasoning",
        ),
        ServerKind(
            name="saltgate",
            constrain=lambda one: {"structured_outputs": {one.kind: one.value}},
            cache="salted",
            most_stops=16,
            image_types=_ALL_IMAGE_TYPES,
            turns_images=True,
        ),
        ServerKind(
            name="other",
            constrain=_as_structured_outputs,
            cache="unknown",
            names_tools=False,
            counts_own_warm_up=True,
        ),
    )
}
