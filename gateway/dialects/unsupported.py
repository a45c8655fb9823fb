"""Fields that would change a reply or its bill, and are refused by each route that lacks them.

Each has the values that ask for nothing, which clients send by default. Any other unknown field is ignored.
"""

from collections.abc import Collection, Mapping
from typing import Any

from saltgate.gateway.errors import ApiError, unsupported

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
    # What a provider would run or keep
    "web_search_options": (),
    "mcp_servers": ([],),
    "container": (),
    "conversation": (),
    "context_management": ([],),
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
    "verbosity": ("medium",),
    "echo": (False,),
    "prompt_logprobs": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    # Billing
    "service_tier": ("auto",),
    "serviceTier": (),
    "speed": ("standard",),
    "performanceConfig": ({}, {"latency": "standard"}),
    "inference_geo": ("global",),
    "prompt_cache_retention": ("24h",),
    "prompt_cache_options": ({},),
    "prompt_cache_breakpoint": (),
    "cache_control": (),
    # The prompt
    "prompt": (),
    "truncation": ("disabled",),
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
}


def refuse_unsupported(body: Mapping[str, Any], implemented: Collection[str], at: str = "") -> None:
    for name in sorted(_NEUTRAL_VALUES.keys() & body.keys()):
        if name not in implemented and body[name] is not None and body[name] not in _NEUTRAL_VALUES[name]:
            raise unsupported(f"{at}.{name}".lstrip("."))


def not_text(param: str, kind: str) -> ApiError:
    message = (
        f"Content of type {kind[:50]!r} at '{param}' is not supported. Models here take text and function "
        "calls: no images, audio, files or hosted tools."
    )
    return ApiError(400, "unsupported_parameter", message, param=param)


def not_a_function(param: str, kind: str) -> ApiError:
    message = (
        f"The tool type {kind[:50]!r} at '{param}' is not supported. There are no hosted or built-in tools "
        "here, only functions with a JSON schema, which the caller runs."
    )
    return ApiError(400, "unsupported_parameter", message, param=param)
