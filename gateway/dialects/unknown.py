"""Takes out of a body all that its dialect does not know, so that a client's new field breaks nothing."""

from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, get_args, get_type_hints

from msgspec import Struct
from msgspec.structs import fields

from saltgate.engine.text.chat import Json
from saltgate.gateway.omissions import ExtraField, Omissions

_MOST_UNKNOWN_FIELDS = 256  # of one object; more are neither named nor passed on
_KEPT_OF_UNKNOWN_TYPES = ("type", "cache_control", "prompt_cache_breakpoint")

# The fields that change a reply or its bill, each with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Tools and structured output
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
    "structural_tag": (),
    # What a provider would run or keep
    "web_search_options": (),
    "container": (),
    "conversation": (),
    "thread": (),
    "compaction": (),
    "background": (False,),
    "guardrailConfig": ({},),
    "promptVariables": ({},),
    # Other kinds of output
    "logprobs": (False,),
    "top_logprobs": (0,),
    "n": (1,),
    "audio": (),
    "modalities": (["text"], []),
    "moderation": (),
    "reasoning": ({},),
    "reasoning_effort": ("none",),
    "thinking": ({"type": "disabled"},),
    "echo": (False,),
    "prompt_logprobs": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    # Billing
    "service_tier": ("auto",),
    "serviceTier": (),
    "billing_policy": ({},),
    "speed": ("standard",),
    "performanceConfig": ({}, {"latency": "standard"}),
    "inference_geo": ("global",),
    "prompt_cache_retention": ("24h",),
    "prompt_cache_options": ({},),
    "prompt_cache_breakpoint": (),
    "cache_control": (),
    # The prompt
    "prompt": (),
    "suffix": ("",),
    "system": ("",),
    "documents": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    # Decoding
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "typical_p": (1,),
    "top_a": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "lora": ([],),
    # Other APIs' names for settings that we have
    "max_tokens": (),
    "max_completion_tokens": (),
    "stop": ([], ""),
    "do_sample": (True,),
    "min_new_tokens": (0,),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "stop_sequences": ([],),
    "top_k": (0, -1),
    "top_p": (1,),
    "topK": (),
}
# The same for embeddings and reranking, in the names of vLLM, llama.cpp, Jina, Cohere, Voyage and TEI.
_NEUTRAL_VALUES_OF_ENCODERS: dict[str, tuple[object, ...]] = {
    # What the model reads
    "task": (),
    "input_type": (),
    "instruction": ("",),
    "prompt_name": (),
    "messages": (),
    "chat_template": (),
    "add_special_tokens": (True,),
    "truncation_side": ("right",),
    "truncation_direction": ("right", "Right"),
    "late_chunking": (False,),
    "max_chunks_per_doc": (),
    "max_tokens_per_query": (0,),
    "rank_fields": (["text"], []),
    # What comes back
    "normalize": (),
    "normalized": (),
    "embd_normalize": (),
    "use_activation": (),
    "dimensions": (),
    "output_dimension": (),
    "embed_dtype": ("float32",),
    "output_dtype": ("float",),
    "embedding_type": ("float",),
    "embedding_types": (["float"],),
    "endianness": ("little", "native"),
    "return_multivector": (False,),
    "top_k": (),
    "cache_control": (),
}


class _Shape(NamedTuple):
    """A struct's fields by their names on the wire, and the structs that some of them hold.

    A struct for several types of object lists those that it knows as `TYPES`. One that holds settings says so
    with `HAS_SETTINGS`, since only there can an unknown field be binding. Those fields are in `neutral`, and
    are others if it `IS_FOR_AN_ENCODER`.
    """

    names: frozenset[str]
    inner: dict[str, type[Struct]]
    types: frozenset[str] | None
    neutral: Mapping[str, tuple[object, ...]]


def known_part(body: Mapping[str, Any], struct: type[Struct], omissions: Omissions, at: str = "") -> Json:
    """The body without what `struct` lacks. Its own such fields become extra fields; deeper ones are named.

    An object of an unknown type keeps only its type and its cache marker, since its other fields may have any
    shape. Its dialect decides what becomes of it.
    """
    shape = _shape_of(struct)
    if not body.keys() <= shape.names:
        omissions.extra_fields |= _unknown_fields(body, shape, at)
    return _with_known_inner(body, shape, omissions, at)


def _known(value: Any, shape: _Shape, omissions: Omissions, path: str) -> Any:
    if isinstance(value, list):
        return [_known(item, shape, omissions, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if shape.types and isinstance(kind := value.get("type"), str) and kind not in shape.types:
        return {name: value[name] for name in _KEPT_OF_UNKNOWN_TYPES if name in value}
    if not value.keys() <= shape.names and (shape.neutral or not omissions.is_full):
        for field in _unknown_fields(value, shape, path).values():
            omissions.add_unknown(field)
    return value if shape.inner.keys().isdisjoint(value) else _with_known_inner(value, shape, omissions, path)


def _with_known_inner(value: Mapping[str, Any], shape: _Shape, omissions: Omissions, path: str) -> Json:
    known = dict(value)
    for name, inner in value.items():
        if name in shape.inner and isinstance(inner, (list, dict)):
            known[name] = _known(inner, _shape_of(shape.inner[name]), omissions, _joined(path, name))
    return known


def _unknown_fields(value: Mapping[str, Any], shape: _Shape, path: str) -> dict[str, ExtraField]:
    """Every binding one is among them, however many others there are, unless its value is neutral."""
    neutral = shape.neutral
    names = [*sorted(neutral.keys() & value.keys()), *islice(value, len(shape.names) + _MOST_UNKNOWN_FIELDS)]
    return {
        name: ExtraField(_joined(path, name), value[name], is_binding=name in neutral)
        for name in names
        if name not in shape.names and not (name in neutral and value[name] in (None, *neutral[name]))
    }


@cache
def _shape_of(struct: type[Struct]) -> _Shape:
    hints, own = get_type_hints(struct), fields(struct)
    neutral = _NEUTRAL_VALUES_OF_ENCODERS if getattr(struct, "IS_FOR_AN_ENCODER", False) else _NEUTRAL_VALUES
    return _Shape(
        frozenset(field.encode_name for field in own),
        {field.encode_name: inner for field in own if (inner := _struct_in(hints[field.name]))},
        getattr(struct, "TYPES", None),
        neutral if getattr(struct, "HAS_SETTINGS", False) else {},
    )


def _struct_in(annotation: Any) -> type[Struct] | None:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return annotation
    return next(filter(None, map(_struct_in, get_args(annotation))), None)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
