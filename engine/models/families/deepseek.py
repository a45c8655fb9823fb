"""DeepSeek V3, whose layers R1, Kimi K2 and GLM-4.7-Flash have too."""

from typing import Literal

from saltgate.engine.models.config import Count, CountOrZero, Positive
from saltgate.engine.models.grouped_experts import GroupedExpertsConfig
from saltgate.engine.models.layers.latent_attention import LatentAttention
from saltgate.engine.models.layers.layer import Layer


class DeepseekV3(GroupedExpertsConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 4096
    kv_lora_rank: Count = 512
    q_lora_rank: Count | None = 1536
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    attention_bias: bool = False
    index_topk: None = None  # with it, this is V3.2, whose attention is sparse

    def layer(self, index: int) -> Layer:
        attention = LatentAttention(
            heads=self.num_attention_heads,
            latent_size=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            key_size=self.qk_nope_head_dim,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            rope=self.rope_parameters,
            is_interleaved=self.rope_interleave,
            has_bias=self.attention_bias,
        )
        return Layer(attention, self.feed_forward(index))


class Glm4MoeLite(DeepseekV3, frozen=True, kw_only=True):
    max_position_embeddings: Count = 202_752
    rms_norm_eps: float = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    first_k_dense_replace: CountOrZero = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8

    def is_dense(self, index: int) -> bool:
        return self.is_of_type(index, "dense", self.mlp_layer_types, otherwise=super().is_dense(index))
