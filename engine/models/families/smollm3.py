"""SmolLM3: Llama's layers, some of them without RoPE."""

from dataclasses import replace
from typing import ClassVar, Literal

from saltgate.engine.models.config import Count, Json
from saltgate.engine.models.families.llama import Llama
from saltgate.engine.models.layers.attention import Attention


class SmolLm3(Llama, frozen=True, kw_only=True):
    usual_rope: ClassVar[Json] = {"rope_theta": 2e6}

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32_768
    tie_word_embeddings: bool = True
    no_rope_layers: list[Literal[0, 1]] | None = None  # despite the name, 1 is a layer with RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        return attention if self._has_rope(index) else replace(attention, rope=None)

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval > 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each of num_hidden_layers")
        return bool(self.no_rope_layers[index])
