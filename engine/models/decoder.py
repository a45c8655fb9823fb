"""The forward pass of a decoder-only model, whatever its kinds of layer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import AttentionBatch, StateBatch
from saltgate.engine.models.builder import LayerBuilder
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.models.plan import ModelPlan
from saltgate.engine.offloading.offloader import Offloader
from saltgate.engine.weights.weights import Weights

Batches = dict[CacheKind, AttentionBatch | StateBatch]
"""One step's indices into each kind of cache."""

# Where checkpoints have their text model and its head. Those that take images too differ.
_HEADS = {
    "model": "lm_head",
    "model.language_model": "lm_head",
    "model.text_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


def layer_builder(
    plan: ModelPlan,
    weights: Weights,
    placement: Placement,
    max_length: int,
    offloader: Offloader | None = None,
) -> LayerBuilder:
    return LayerBuilder(
        weights=weights,
        kernels=placement.kernels,
        offloader=offloader,
        shard=placement.shard,
        all_reduce=placement.group.all_reduce,
        device=placement.device,
        max_length=max_length,
        hidden_size=plan.hidden_size,
        norm_epsilon=plan.norm_epsilon,
        norm_offset=plan.norm_offset,
    )


class Decoder:
    """One rank's part of a model, built from its plan. A stage of a pipeline has only some `layers`.

    A draft head reads features: the residual before each of the ascending `feature_layers`, where the number
    of layers stands for the residual after the last. They must be set before a step is recorded.
    """

    feature_layers: tuple[int, ...] = ()

    def __init__(
        self,
        plan: ModelPlan,
        weights: Weights,
        placement: Placement,
        max_length: int,
        *,
        layers: range | None = None,
        has_head: bool = True,
        offloader: Offloader | None = None,
    ) -> None:
        self.plan = plan
        self.max_length = max_length
        self.offloader = offloader
        layers = layers or range(len(plan.layers))
        self.cache_specs = plan.cache_specs(placement.shard)[layers.start : layers.stop]
        self._first_layer = layers.start
        self._is_last = layers.stop == len(plan.layers)
        self._activation_dtype = placement.activation_dtype
        self._kernels = placement.kernels
        builder = layer_builder(plan, weights, placement, max_length, offloader)
        root = next((one for one in _HEADS if f"{one}.norm.weight" in weights), "model")
        with builder.loading("feed_forward"):  # unless a layer says otherwise
            self._layers = [plan.layers[at].build(builder, f"{root}.layers.{at}") for at in layers]
        if not self._is_last:
            return
        self._norm = builder.norm(f"{root}.norm", plan.logit_scale)
        if placement.shard.rank == 0:  # the others are sent embeddings, and draw no tokens
            self.embedding = weights.table(f"{root}.embed_tokens", plan.vocab_size, plan.hidden_size)
            per_layer = plan.layer_embeddings
            self._layer_embeddings = per_layer.build(builder, root, plan.vocab_size) if per_layer else None
            if has_head:
                self._load_head(weights, root)

    def _load_head(self, weights: Weights, root: str) -> None:
        plan, embedding = self.plan, f"{root}.embed_tokens"
        # As in transformers, which can save a head of its own under a config that calls it tied.
        is_tied = plan.ties_head and not weights.differ(_HEADS[root], embedding, *self.embedding.shape)
        layer, table = (embedding, self.embedding) if is_tied else (_HEADS[root], None)
        product, cap = weights.head(layer, plan.vocab_size, plan.hidden_size, table), plan.logit_cap
        self.head = (lambda hidden: product(hidden).float().div_(cap).tanh_().mul_(cap)) if cap else product

    def embed(self, token_ids: Tensor) -> Tensor:
        """As [tokens, the plan's `embedding_size`]."""
        rows = self.embedding.index_select(0, token_ids).to(self._activation_dtype)
        if self.plan.embedding_scale != 1:
            rows.mul_(self.plan.embedding_scale)
        if self._layer_embeddings:
            return torch.cat([rows, self._layer_embeddings(token_ids, rows)], dim=1)
        return rows

    def forward(self, embeddings: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        """Turns embeddings, which it may overwrite, into final hidden states, and writes the layers' caches.

        If they are wider than the hidden size, the features from earlier stages follow, and each further part
        is the input of one more layer. A stage before the last gives the residual instead, with its pending
        update added. In the result, any features follow the states.
        """
        kernels, hidden, carried = self._kernels, self.plan.hidden_size, self._carried_width
        features = [kernels.columns(embeddings, range(hidden, carried))] if carried > hidden else []
        if self._first_layer == 0 and 0 in self.feature_layers:
            features.append(kernels.columns(embeddings, range(hidden)))
        layers = self._after_each_layer(embeddings, batches, caches)
        for following, (residual, update) in enumerate(layers, self._first_layer + 1):
            if following in self.feature_layers:  # from a copy, so that the model's own sums round as ever
                features.append(self._updated(kernels.columns(residual, range(hidden)), update))
        states = self._norm(residual, update) if self._is_last else self._updated(residual, update)
        return kernels.side_by_side(states, *features) if features else states

    def for_next_stage(self, residual: Tensor, embeddings: Tensor) -> Tensor:
        """The next stage's embeddings: what `forward` made of these, and the inputs of later layers."""
        used = self._carried_width + len(self._layers) * self.plan.layer_input_size
        return torch.cat([residual, embeddings[:, used:]], dim=1)

    def layer_by_layer(
        self, embeddings: Tensor, batches: Batches, caches: list[LayerCache]
    ) -> Iterator[Tensor]:
        """`forward`, which yields after each layer. The last time, it gives the final states."""
        for done, (residual, update) in enumerate(self._after_each_layer(embeddings, batches, caches), 1):
            yield self._norm(residual, update) if done == len(self._layers) else residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()

    @property
    def _carried_width(self) -> int:
        """Of the residual and the features that come into this stage."""
        earlier = sum(at <= self._first_layer for at in self.feature_layers) if self._first_layer else 0
        return (1 + earlier) * self.plan.hidden_size

    def _updated(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return residual if update is None else self._kernels.add_and_scale(residual, update, 1)

    def _after_each_layer(
        self, embeddings: Tensor, batches: Batches, caches: list[LayerCache]
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yields the residual and its pending update."""
        columns, hidden, size = self._kernels.columns, self.plan.hidden_size, self.plan.layer_input_size
        starts = range(self._carried_width, width := embeddings.shape[1], size)
        inputs = (columns(embeddings, range(start, start + size)) for start in starts)
        residual, update = columns(embeddings, range(hidden)) if width > hidden else embeddings, None
        for at, (layer, spec) in enumerate(zip(self._layers, self.cache_specs, strict=True)):
            cache = caches[at - spec.layers_back]
            update = layer(residual, update, cache, batches[spec.kind], next(inputs, None))
            yield residual, update
