"""The forward pass of a decoder-only model, whatever its kinds of layer."""

from collections.abc import Callable, Iterator
from typing import ParamSpec

from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import AttentionBatch, StateBatch
from saltgate.engine.kernels.reference.kernels import NormedProduct
from saltgate.engine.models.builder import LayerBuilder
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.models.plan import Layer, ModelPlan
from saltgate.engine.weights.weights import Weights

Batches = dict[CacheKind, AttentionBatch | StateBatch]
"""One step's indices into each kind of cache."""

_Inputs = ParamSpec("_Inputs")

# Where checkpoints have their text model and its head. Those that take images too differ.
_HEADS = {
    "model": "lm_head",
    "model.language_model": "lm_head",
    "model.text_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


class Decoder:
    """One rank's part of a model, built from its plan."""

    def __init__(
        self,
        plan: ModelPlan,
        weights: Weights,
        placement: Placement,
        max_length: int,
        *,
        has_head: bool = True,
    ) -> None:
        self.plan = plan
        self.max_length = max_length
        self.cache_specs = [layer.mixer.sharded(placement.shard).cache for layer in plan.layers]
        self._activation_dtype = placement.activation_dtype
        builder = LayerBuilder(
            weights=weights,
            kernels=placement.kernels,
            shard=placement.shard,
            device=placement.device,
            max_length=max_length,
            hidden_size=plan.hidden_size,
            norm_epsilon=plan.norm_epsilon,
            norm_offset=plan.norm_offset,
        )
        root = next((one for one in _HEADS if f"{one}.norm.weight" in weights), "model")
        self._layers = [
            _DecoderLayer(one, builder, placement, f"{root}.layers.{at}")
            for at, one in enumerate(plan.layers)
        ]
        self._norm = builder.norm(f"{root}.norm", plan.logit_scale)
        if placement.shard.rank == 0:  # the others are sent embeddings, and draw no tokens
            self._embedding = weights.table(f"{root}.embed_tokens", plan.vocab_size, plan.hidden_size)
            if has_head:
                self._load_head(weights, root)

    def _load_head(self, weights: Weights, root: str) -> None:
        plan, embedding = self.plan, f"{root}.embed_tokens"
        # As in transformers, which can save a head of its own under a config that calls it tied.
        is_tied = plan.ties_head and not weights.differ(_HEADS[root], embedding, *self._embedding.shape)
        layer, table = (embedding, self._embedding) if is_tied else (_HEADS[root], None)
        self.head = weights.head(layer, plan.vocab_size, plan.hidden_size, table)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self._embedding.index_select(0, token_ids).to(self._activation_dtype)
        return rows if self.plan.embedding_scale == 1 else rows.mul_(self.plan.embedding_scale)

    def forward(self, residual: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        """Turns embeddings, which it overwrites, into final hidden states, and writes the layers' caches.

        If they are wider than the hidden size, each further part is added after one more layer.
        """
        update, later = None, []
        if residual.shape[1] > self.plan.hidden_size:
            residual, *later = (
                part.contiguous() for part in residual.chunk(residual.shape[1] // self.plan.hidden_size, 1)
            )
        for layer, cache in zip(self._layers, caches, strict=True):
            update = layer.forward(residual, update, cache, batches)
            if later:
                residual += later.pop(0)
        return self._norm(residual, update)

    def layer_by_layer(
        self, residual: Tensor, batches: Batches, caches: list[LayerCache]
    ) -> Iterator[Tensor]:
        """`forward` for text, which yields after each layer. The last time, it gives the final states."""
        update = None
        for layer, cache in zip(self._layers, caches, strict=True):
            update = layer.forward(residual, update, cache, batches)
            yield self._norm(residual, update) if layer is self._layers[-1] else residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()


class _DecoderLayer:
    """A mixer and a feed-forward sublayer, with their norms."""

    def __init__(self, plan: Layer, builder: LayerBuilder, placement: Placement, name: str) -> None:
        first, second = f"{name}.input_layernorm", f"{name}.post_attention_layernorm"
        self._after_mixer = self._after_feed_forward = None
        if plan.norms_results:
            self._after_mixer, second = builder.norm(second), f"{name}.pre_feedforward_layernorm"
            self._after_feed_forward = builder.norm(f"{name}.post_feedforward_layernorm")
        self._cache_kind = plan.mixer.cache.kind
        self._mix = _all_reduced(plan.mixer.build(builder, name, first), placement)
        self._feed_forward = _all_reduced(plan.feed_forward.build(builder, name, second), placement)

    def forward(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batches: Batches) -> Tensor:
        mixed = _through(self._after_mixer, self._mix(residual, update, cache, batches[self._cache_kind]))
        return _through(self._after_feed_forward, self._feed_forward(residual, mixed))


def _all_reduced(sublayer: Callable[_Inputs, Tensor], placement: Placement) -> Callable[_Inputs, Tensor]:
    """Adds up the ranks' results, each of which comes from one rank's heads or columns."""
    if placement.shard.size == 1:
        return sublayer
    exchange, all_reduce = placement.kernels.exchange, placement.group.all_reduce
    return lambda *inputs, **named: exchange(all_reduce, sublayer(*inputs, **named))


def _through(norm: NormedProduct | None, x: Tensor) -> Tensor:
    return norm(x, None) if norm else x
