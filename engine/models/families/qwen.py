"""Qwen2 (which is Qwen2.5 too), Qwen3 and Qwen3's mixture of experts."""

from dataclasses import replace
from typing import Literal

from saltgate.engine.models.config import Count, DecoderConfig
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.experts import MixtureOfExperts
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.router import Router


class Qwen2(DecoderConfig, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    dual_chunk_attention_config: None = None

    def attention(self, index: int) -> Attention:
        window = self.sliding_window if self.use_sliding_window and self.slides(index) else None
        return replace(super().attention(index), window=window, has_bias=True)

    def slides(self, index: int) -> bool:
        is_late = index >= self.max_window_layers
        return self.is_of_type(index, "sliding_attention", self.layer_types, otherwise=is_late)


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(index), has_bias=bias, has_output_bias=bias, has_head_norms=True)


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    head_dim: Count | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None  # the same, as transformers 5 writes it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def slides(self, index: int) -> bool:
        return True

    def layer(self, index: int) -> Layer:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().layer(index)
        experts = MixtureOfExperts(
            count=self.num_local_experts or self.num_experts,
            chosen=self.num_experts_per_tok,
            inner=self.moe_intermediate_size,
            router=Router(renormalizes=self.norm_topk_prob),
        )
        return Layer(self.attention(index), experts)
