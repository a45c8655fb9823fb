"""Qwen3.5's text model, which mixes attention with Gated DeltaNet, dense or a mixture of experts."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec

from saltgate.engine.models.config import Count, CountOrZero, DecoderConfig, Json
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.base import FeedForward
from saltgate.engine.models.layers.delta_net import DeltaNet
from saltgate.engine.models.layers.experts import MixtureOfExperts, SharedExpert
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.mlp import Mlp
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.models.prediction import PredictionLayer


class Qwen35(DecoderConfig, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {
        "partial_rotary_factor": 0.25,
        "mrope_section": (11, 11, 10),
        "mrope_interleaved": True,
    }

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"  # of DeltaNet; two names for one function
    full_attention_interval: Count = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2)] = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    mtp_num_hidden_layers: CountOrZero = 1
    mtp_use_dedicated_embeddings: bool = False

    def layer(self, index: int) -> Layer:
        by_interval = (index + 1) % self.full_attention_interval == 0
        if self.is_of_type(index, "full_attention", self.layer_types, otherwise=by_interval):
            return Layer(self.attention(index), self.feed_forward())
        delta_net = DeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        return Layer(delta_net, self.feed_forward())

    def attention(self, index: int) -> Attention:
        usual, bias = super().attention(index), self.attention_bias
        return replace(usual, has_bias=bias, has_output_bias=bias, has_head_norms=True, is_gated=True)

    def prediction(self) -> PredictionLayer | None:
        if not self.mtp_num_hidden_layers or self.mtp_use_dedicated_embeddings:
            return None
        return PredictionLayer(
            layer=Layer(self.attention(self.num_hidden_layers), self.feed_forward()),
            name="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            state_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
        )

    def feed_forward(self) -> FeedForward:
        return Mlp(self.intermediate_size)

    def plan(self) -> ModelPlan:
        return replace(super().plan(), norm_offset=1)


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 2
    intermediate_size: Count = 1  # no layer is dense, so configs leave it out
    mlp_only_layers: tuple[()] = ()
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: Literal[True] = True

    def feed_forward(self) -> FeedForward:
        return MixtureOfExperts(
            count=self.num_experts,
            chosen=self.num_experts_per_tok,
            inner=self.moe_intermediate_size,
            shared=SharedExpert(
                self.shared_expert_intermediate_size, "mlp.shared_expert", "mlp.shared_expert_gate"
            ),
        )
