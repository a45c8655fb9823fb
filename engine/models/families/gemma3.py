"""Gemma 3's text model."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from saltgate.engine.models.config import Count, DecoderConfig, Json, LayerCount, rope_from
from saltgate.engine.models.layers.layer import Layer, SandwichLayer
from saltgate.engine.models.layers.mlp import Mlp
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.rope import Rope


class Gemma3(DecoderConfig, frozen=True, kw_only=True):
    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    window_rope_parameters: Rope
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def normalized(cls, given: Json) -> Json:
        """The config with today's keys, and with a RoPE for each type of layer."""
        by_type = msgspec.convert(given.get("rope_parameters", {}), dict[str, Json | None])
        full = {"rope_theta": given.get("rope_theta", 1e6), "rope_parameters": by_type.get("full_attention")}
        window_theta = {"rope_theta": given.get("rope_local_base_freq")}
        return super().normalized(given | full) | {
            "window_rope_parameters": rope_from(given, window_theta, by_type.get("sliding_attention")),
            "hidden_act": "silu",  # some configs repeat hidden_activation in it, and nothing reads that
        }

    def layer(self, index: int) -> Layer:
        bias, scale = self.attention_bias, self.query_pre_attn_scalar**-0.5
        attention = replace(
            self.attention(index), scale=scale, has_bias=bias, has_output_bias=bias, has_head_norms=True
        )
        by_pattern = (index + 1) % self.sliding_window_pattern > 0
        if self.is_of_type(index, "sliding_attention", self.layer_types, otherwise=by_pattern):
            attention = replace(attention, window=self.sliding_window, rope=self.window_rope_parameters)
        return SandwichLayer(attention, Mlp(self.intermediate_size, "gelu"))

    def plan(self) -> ModelPlan:
        return replace(
            super().plan(), norm_offset=1, embedding_scale=self.hidden_size**0.5, overflows_float16=True
        )
