"""The config.json of BERT, RoBERTa and XLM-RoBERTa, whose layers are the same.

A field's type lists the values that are supported, so any other is refused by name.
"""

from typing import Annotated, Literal

import msgspec

from saltgate.engine.formats.sizes import PublishedFormat
from saltgate.engine.models.config import Count, LayerCount


class BertConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Defaults are those of `transformers`. It is sized as a decoder's `ModelPlan` is."""

    model_type: Literal["bert", "roberta", "xlm-roberta"]
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] = 1
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.is_decoder:
            raise ValueError("is_decoder is set")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.positions < 1:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")

    @property
    def is_roberta(self) -> bool:
        """Whether positions are counted from after the pad token's id, and skip that token."""
        return self.model_type != "bert"

    @property
    def positions(self) -> int:
        return self.max_position_embeddings - (self.pad_token_id + 1 if self.is_roberta else 0)

    def weight_bytes(
        self, quantization: str, float_bytes: int, published: PublishedFormat | None = None
    ) -> int:
        table = (self.vocab_size + self.max_position_embeddings) * self.hidden_size
        width = published.weight_bytes if published else float_bytes if quantization == "none" else 1
        return table * float_bytes + int(self._layer_weights * width)

    def multiplications(self, context: int) -> int:
        """The work for one token of so long an input."""
        return self._layer_weights + 2 * self.num_hidden_layers * self.hidden_size * context

    @property
    def _layer_weights(self) -> int:
        return self.num_hidden_layers * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)
