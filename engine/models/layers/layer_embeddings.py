"""Gemma 4's per-layer embeddings: a small vector for each token and layer, which the layer gates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import Sublayer

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.models.builder import LayerBuilder


@dataclass(frozen=True)
class LayerEmbeddings:
    """A token's `size` numbers for each of the `layers`, from a table and from its ordinary embedding."""

    layers: int
    size: int

    @property
    def width(self) -> int:
        return self.layers * self.size

    def build(self, builder: LayerBuilder, model: str, vocab_size: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function of token ids and their embeddings, which gives [tokens, width]."""
        weights, hidden = builder.weights, builder.hidden_size
        table = weights.table(f"{model}.embed_tokens_per_layer", vocab_size, self.width)
        project = weights.linear({f"{model}.per_layer_model_projection": self.width}, hidden)
        norms = builder.norm_weight(f"{model}.per_layer_projection_norm", self.size).repeat(self.layers, 1)
        # The projection is to be divided by the root of `hidden` before its norm, where only epsilon sees it.
        epsilon = builder.norm_epsilon * hidden

        def embed(token_ids: Tensor, embeddings: Tensor) -> Tensor:
            projected = builder.kernels.norm_heads(project(embeddings), norms, epsilon)
            return projected.add_(table.index_select(0, token_ids), alpha=self.size**0.5).mul_(0.5**0.5)

        return embed


@dataclass(frozen=True)
class EmbeddingGate(Sublayer):
    """Gates a layer's embedding by the residual, and projects that to an update. Each rank has all of it."""

    size: int

    def weight_count(self, hidden_size: int) -> int:
        return 2 * hidden_size * self.size

    def why_not_split(self, ranks: int) -> None:
        return None

    def sharded(self, shard: Shard) -> Self:
        return self

    def build(self, builder: LayerBuilder, layer: str) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function of the residual, which has no update pending, and of the layer's embedding."""
        linear, hidden, gate = builder.weights.linear, builder.hidden_size, builder.kernels.gate
        gates = linear({f"{layer}.per_layer_input_gate": self.size}, hidden)
        project = linear({f"{layer}.per_layer_projection": hidden}, self.size)
        norm = builder.norm(f"{layer}.post_per_layer_input_norm")
        return lambda residual, embedding: norm(project(gate(gates(residual), embedding, "gelu")), None)
