"""Fields of OpenAI and of other servers that would change a reply or its bill, and that we do not implement.

Each has the values that ask for nothing, which clients send by default. Any other unknown field is ignored.
"""

from collections.abc import Mapping
from typing import Any

from gateway.errors import unsupported

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # Tools and structured output
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "grammar": ("",),
    "json_schema": (),
    # Other kinds of output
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
    "service_tier": ("auto", "default"),
    "prompt_cache_retention": ("24h",),
    # The prompt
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
    # Other servers' names for settings that we have
    "do_sample": (True,),
    "min_new_tokens": (0,),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "stop_sequences": ([],),
}


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for name in sorted(_NEUTRAL_VALUES.keys() & body.keys()):
        if body[name] is not None and body[name] not in _NEUTRAL_VALUES[name]:
            raise unsupported(name)
