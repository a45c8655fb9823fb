"""Mistral and Mixtral."""

from dataclasses import replace
from typing import ClassVar

from saltgate.engine.models.config import Count, DecoderConfig, Json
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.experts import ExpertNames, MixtureOfExperts
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.router import Router


class Mistral(DecoderConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096
    layer_types: None = None  # with them it is a Ministral, whose layers differ

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), window=self.sliding_window)


class Mixtral(Mistral, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"rope_theta": 1e6}

    rms_norm_eps: float = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def layer(self, index: int) -> Layer:
        experts = MixtureOfExperts(
            count=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            inner=self.intermediate_size,
            router=Router(name="block_sparse_moe.gate"),
            names=ExpertNames(module="block_sparse_moe.experts", matrices=("w1", "w3", "w2")),
        )
        return Layer(self.attention(index), experts)
