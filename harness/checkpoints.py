"""Small random checkpoints, written by `transformers`, with a tokenizer of one token a byte."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_3B = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Ids below 256 are the bytes themselves.
BOS, TURN, END, OTHER_END = 256, 257, 258, 259
VOCAB_SIZE = 260
CONTEXT = 2048
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
WINDOW = 24
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.01,  # large enough to show whether it is scaled with the residual
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 0.01,  # large enough to show a scale that is left out before a norm
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "rms_norm_eps": 0.01,  # large enough to show that the latents' norms have their own
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "granitemoe": _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 48},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 48,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "intermediate_size": 64,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 320,
    },
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
}
# These differ from one of the above only in layers that others have, so they need fewer tests.
KINDRED_FAMILIES: dict[str, dict[str, Any]] = {
    "granite": _GRANITE,
    "glm4_moe_lite": _LATENT,
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": WINDOW,
        "num_local_experts": 8,
        "intermediate_size": 64,
        "swiglu_limit": 2.0,
    },
    "ministral3": {"head_dim": 32},
    "glm4_moe": {
        "head_dim": 32,
        "attention_bias": True,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
    },
    "qwen3_5_moe_text": FAMILIES["qwen3_5_text"]
    | {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 40,
    },
}


def write_tokenizer(
    folder: Path, *, adds_bos: bool = False, template: str | None = TEMPLATE, end: str = "<|end|>"
) -> Path:
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|turn|>", end, "<|done|>"])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": end, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tiny_settings(family: str, **changes: Any) -> dict[str, Any]:
    common = {
        "vocab_size": 320,  # padded past the tokenizer's
        "hidden_size": 64,
        "intermediate_size": 176,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": END,
    }
    return common | (FAMILIES | KINDRED_FAMILIES)[family] | changes


def write_checkpoint(
    folder: Path,
    *,
    family: str = "llama",
    shard_size: str = "1GB",
    generation: dict[str, Any] | None = None,
    **config: Any,
) -> Path:
    torch.manual_seed(0)
    settings = AutoConfig.for_model(family, **tiny_settings(family, **config))
    model = AutoModelForCausalLM.from_config(settings)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # biases start at 0 and norms at 1, which would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.1
        if name.endswith("A_log"):  # a state that is forgotten within a few tokens would too
            parameter.data -= 5
        if name.endswith("k_norm.weight") and family.startswith("gemma4"):  # nothing else scales its scores
            parameter.data *= len(parameter) ** -0.5
        if name.endswith(("sinks", "proj_bias")):  # and sinks far below the scores, and experts' biases of 0
            parameter.data += torch.rand_like(parameter) * (6 if name.endswith("sinks") else 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # zeros would too
            buffer += torch.randn_like(buffer) * 0.2
        if name.endswith("layer_scalar"):  # and ones
            buffer.uniform_(0.2, 0.9)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "generation_config.json").write_text(
        json.dumps(generation or {"eos_token_id": [END, OTHER_END]})
    )
    return write_tokenizer(folder)


def write_reciter(
    folder: Path,
    script: list[str],
    *,
    template: str | None = None,
    control: tuple[str, ...] = (),
    end: str = "<|end|>",
) -> Path:
    """A model that answers every chat with `script`, each string of which is a token that occurs once.

    Those in `control` are control tokens, and `end` is the end token. Where a grammar allows only one text,
    it forces the tokenizer's tokens for that, so no string may begin in such a text and run far past it.
    """
    return write_scripted(
        folder, {":": script}, template or TEMPLATE.replace("<|turn|>assistant:", ":"), control, end=end
    )


def write_scripted(
    folder: Path,
    scripts: dict[str, list[str]],
    template: str,
    control: tuple[str, ...] = (),
    context: int = CONTEXT,
    end: str = "<|end|>",
) -> Path:
    """A model that recites one of several `scripts`: the one whose key is its prompt's last character."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
    }
    settings: dict[str, Any] = {"vocab_size": 320, "max_position_embeddings": context, "eos_token_id": END}
    model = LlamaForCausalLM(LlamaConfig(**sizes | settings))
    for parameter in model.parameters():
        parameter.data.fill_(1 if parameter.dim() == 1 else 0)  # so the layer passes the embedding through
    tokens = [token for script in scripts.values() for token in script]
    chains = [
        [ord(key), *(VOCAB_SIZE + tokens.index(one) for one in own), END] for key, own in scripts.items()
    ]
    for place, (token, successor) in enumerate(pair for chain in chains for pair in pairwise(chain)):
        model.model.embed_tokens.weight.data[token, place] = 1
        model.lm_head.weight.data[successor, place] = 10
    model.save_pretrained(folder)
    write_tokenizer(folder, template=template, end=end)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(tokens)
    tokenizer.add_special_tokens(list(control))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
