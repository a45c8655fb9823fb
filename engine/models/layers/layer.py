"""A decoder layer: how its sublayers and their norms are joined to the residual."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import FeedForward, Mixer, MixerForward, Sublayer

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.reference.kernels import NormedProduct
    from saltgate.engine.models.builder import LayerBuilder

LayerForward = Callable[["Tensor", "Tensor | None", Any, Any, "Tensor | None"], "Tensor | None"]
"""Takes what a `MixerForward` does, and then the layer's own part of the embeddings, if they have one.

It returns the update that it has not yet added to the residual, if there is one.
"""


@dataclass(frozen=True)
class Layer:
    """A mixer and then a feed-forward sublayer, each with a norm before it."""

    mixer: Mixer
    feed_forward: FeedForward

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.mixer, self.feed_forward

    def sharded(self, shard: Shard) -> Self:
        return replace(self, mixer=self.mixer.sharded(shard), feed_forward=self.feed_forward.sharded(shard))

    def build(self, builder: LayerBuilder, name: str) -> LayerForward:
        """Loads the weights of the layer called `name`."""
        mix, feed_forward = self._build_mixer(builder, name), self._build_feed_forward(builder, name)

        def forward(
            residual: Tensor, update: Tensor | None, cache: Any, batch: Any, own_input: Tensor | None
        ) -> Tensor:
            update = feed_forward(residual, mix(residual, update, cache, batch))
            if own_input is not None:  # Qwen3-VL's features from within its tower
                residual += own_input
            return update

        return forward

    def _build_mixer(self, builder: LayerBuilder, name: str) -> MixerForward:
        with builder.loading("mixer"):
            return builder.all_reduced(self.mixer.build(builder, name, f"{name}.input_layernorm"))

    def _build_feed_forward(self, builder: LayerBuilder, name: str) -> NormedProduct:
        return builder.all_reduced(self.feed_forward.build(builder, name, f"{name}.post_attention_layernorm"))


@dataclass(frozen=True)
class SandwichLayer(Layer):
    """A layer whose sublayers have a norm after them too, as Gemma's do."""

    def _build_mixer(self, builder: LayerBuilder, name: str) -> MixerForward:
        mix, norm = super()._build_mixer(builder, name), builder.norm(f"{name}.post_attention_layernorm")
        return lambda *inputs: norm(mix(*inputs), None)

    def _build_feed_forward(self, builder: LayerBuilder, name: str) -> NormedProduct:
        before, norm = f"{name}.pre_feedforward_layernorm", builder.norm(f"{name}.post_feedforward_layernorm")
        feed_forward = builder.all_reduced(self.feed_forward.build(builder, name, before))
        return lambda *inputs: norm(feed_forward(*inputs), None)
