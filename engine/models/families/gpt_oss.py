"""gpt-oss: attention with sinks, over a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import ClassVar, Literal

from saltgate.engine.kernels.activations import ClampedSwiglu
from saltgate.engine.models.config import Count, DecoderConfig, Json, Positive
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.experts import ExpertNames, MixtureOfExperts
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.router import Router
from saltgate.engine.models.plan import ModelPlan

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(DecoderConfig, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"rope_theta": 150_000.0}

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131_072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Count = 128
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def normalized(cls, given: Json) -> Json:
        usual: Json = {"torch_dtype": "bfloat16"}  # the published configs name no type
        if "rope_scaling" not in given:
            usual["rope_parameters"] = _YARN
        return super().normalized(usual | given)

    def attention(self, index: int) -> Attention:
        slides = self.is_of_type(index, "sliding_attention", self.layer_types, otherwise=index % 2 == 0)
        bias, window = self.attention_bias, self.sliding_window if slides else None
        return replace(
            super().attention(index), window=window, has_bias=bias, has_output_bias=bias, has_sinks=True
        )

    def layer(self, index: int) -> Layer:
        experts = MixtureOfExperts(
            count=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            inner=self.intermediate_size,
            router=Router(name="mlp.router", has_bias=True),
            activation=ClampedSwiglu(self.swiglu_alpha, self.swiglu_limit),
            has_bias=True,
            names=ExpertNames(is_interleaved=True),
        )
        return Layer(self.attention(index), experts)

    def plan(self) -> ModelPlan:
        return replace(super().plan(), overflows_float16=True)
