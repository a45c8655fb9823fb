from dataclasses import replace

from engine.models.config import Count, DecoderConfig
from engine.models.plan import Layer, Mlp


class Llama(DecoderConfig, frozen=True, kw_only=True):
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> Layer:
        bias = self.attention_bias
        attention = replace(self.attention(index), has_bias=bias, has_output_bias=bias)
        return Layer(attention, Mlp(self.intermediate_size, has_bias=self.mlp_bias))
