"""A trained head in the format of the `speculators` package, which vLLM reads too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from saltgate.engine.distillation.head import HEAD_SIZE, NORM_EPSILON, ROPE_THETA, Head, feature_layers
from saltgate.engine.distillation.trainer import STEP_SHARES
from saltgate.engine.distillation.vocabulary import Vocabulary
from saltgate.engine.models.plan import ModelPlan


@torch.no_grad()
def head_tensors(head: Head, vocabulary: Vocabulary) -> dict[str, Tensor]:
    queries, keys, values = torch.cat([head.qkv_of_token, head.qkv_of_state], dim=1).chunk(3)
    gate, up = head.gate_up.chunk(2)
    ones = torch.ones(head.size)
    layer = {
        "input_layernorm": ones,
        "hidden_norm": ones,
        "self_attn.q_proj": queries,
        "self_attn.k_proj": keys,
        "self_attn.v_proj": values,
        "self_attn.o_proj": head.attention_output,
        "post_attention_layernorm": ones,
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": head.down,
    }
    weights = {f"layers.0.{name}": weight for name, weight in layer.items()} | {
        "embed_tokens": vocabulary.embeddings,
        "fc": torch.cat(list(head.fusion), dim=1),
        "norm": head.norm_weight,
        "lm_head": head.output_rows,
    }
    weights |= {f"fc_norm.{at}": 1 / scales for at, scales in enumerate(head.feature_scales)}
    tensors = {f"{name}.weight": one.to("cpu", torch.bfloat16, copy=True) for name, one in weights.items()}
    tokens, all_tokens = vocabulary.draft_tokens, torch.arange(len(vocabulary.embeddings))
    if len(tokens) < len(all_tokens):
        tensors |= {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.isin(all_tokens, tokens)}
    return tensors


def head_config(
    head: Head, vocabulary: Vocabulary, plan: ModelPlan, model: str, architectures: Sequence[str]
) -> dict[str, Any]:
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": len(STEP_SHARES)}],
            "verifier": {"name_or_path": model, "architectures": architectures},
        },
        "dtype": "bfloat16",
        "draft_vocab_size": len(vocabulary.draft_tokens),
        "eagle_aux_hidden_state_layer_ids": feature_layers(len(plan.layers)),
        "fc_norm": True,  # features of one size lose little in an int8 product
        "norm_before_residual": True,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": plan.vocab_size,
            "hidden_size": head.size,
            "intermediate_size": head.down.shape[1],
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": head.heads,
            "num_key_value_heads": head.heads,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": plan.positions,
            "rms_norm_eps": NORM_EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "tie_word_embeddings": False,
        },
    }
