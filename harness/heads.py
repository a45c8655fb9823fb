"""Tiny EAGLE-3 heads with seeded weights, for the tiny models of `checkpoints`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.checkpoints import tiny_settings

HEAD_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "norm_before_residual": {"norm_before_residual": True, "norm_before_fc": True},
    "qwen3": {
        "fc_norm": True,
        "norm_output": True,
        "layer": {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 32},
    },
}
DRAFT_STEPS = 3


def seeded(seed: int, *shape: int) -> Tensor:
    """Normal values that stay the same in every release of NumPy and on every processor."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float()


def sample_for_head() -> tuple[list[int], Tensor]:
    """Tokens, and the features of each."""
    tokens = list(b"The salt road runs east.")
    return tokens, seeded(0, len(tokens), 3 * tiny_settings("llama")["hidden_size"])


def write_head(
    folder: Path,
    *,
    token_ids: Sequence[int] = range(3, 260, 8),
    is_original: bool = False,
    without: Sequence[str] = (),
    layer: dict[str, Any] | None = None,
    **config: Any,
) -> Path:
    """A head that drafts `token_ids`, in the `speculators` format or the original one."""
    usual = {name: tiny_settings("llama")[name] for name in ("vocab_size", "hidden_size")}
    sizes = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    settings = {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 500.0, **usual, **sizes}
    settings |= layer or {}
    config = {"draft_vocab_size": len(token_ids), "eagle_aux_hidden_state_layer_ids": [0, 1, 2], **config}
    tensors = {
        f"{name}.weight": 1 + seeded(seed, *shape) / 10 if len(shape) == 1 else seeded(seed, *shape) / 10
        for seed, (name, shape) in enumerate(_shapes(settings, config).items(), 1)
        if name not in without
    }
    tensors["d2t"] = torch.tensor(token_ids) - torch.arange(len(token_ids))
    tensors["t2d"] = torch.isin(torch.arange(settings["vocab_size"]), torch.tensor(token_ids))
    if is_original:
        tensors = {name.replace("layers.0.", "midlayer."): one for name, one in tensors.items()}
        config |= {"architectures": ["LlamaForCausalLM"], **settings}
    else:
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": settings}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _shapes(layer: dict[str, Any], config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = size * layer["num_attention_heads"], size * layer["num_key_value_heads"]
    feature = config.get("target_hidden_size", hidden)
    shapes: dict[str, tuple[int, ...]] = {
        "embed_tokens": (layer["vocab_size"], hidden),
        "fc": (hidden, 3 * feature),
        "layers.0.hidden_norm": (hidden,),
        "norm": (hidden,),
        "lm_head": (config["draft_vocab_size"], hidden),
    }
    shapes |= {"input_norm": (3 * feature,)} if config.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{at}": (feature,) for at in range(3) if config.get("fc_norm")}
    for at in range(layer["num_hidden_layers"]):
        inputs = hidden if at else 2 * hidden
        own: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        own |= {f"self_attn.{one}_norm": (size,) for one in "qk" if layer["model_type"] == "qwen3"}
        shapes |= {f"layers.{at}.{name}": shape for name, shape in own.items()}
    return shapes
