"""Llama, and the models that share its config, such as SmolLM2."""

from dataclasses import replace

from saltgate.engine.models.config import Count, DecoderConfig
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.mlp import Mlp


class Llama(DecoderConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(index), has_bias=bias, has_output_bias=bias)

    def layer(self, index: int) -> Layer:
        return Layer(self.attention(index), Mlp(self.intermediate_size, has_bias=self.mlp_bias))
