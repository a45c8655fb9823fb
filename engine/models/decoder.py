from torch import Tensor

from engine.kernels.reference import NormedProduct
from engine.models.attention import AttentionBlock
from engine.models.delta_net import DeltaNetBlock
from engine.models.feed_forward import experts_block, mlp_block
from engine.models.parts import Batches, LayerCache, Parts
from engine.models.plan import Attention, Layer, Mlp, ModelPlan
from engine.placement import Placement
from engine.weights.weights import Weights

# Where checkpoints have their text model and its head. Those that take images too differ.
_HEADS = {
    "model": "lm_head",
    "model.language_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


class Decoder:
    """A model of any family, from its plan."""

    def __init__(self, plan: ModelPlan, weights: Weights, placement: Placement, max_length: int) -> None:
        self.plan = plan
        self.max_length = max_length
        self._activation_dtype = placement.activation_dtype
        parts = Parts(plan, weights, placement, max_length)
        root = next((one for one in _HEADS if f"{one}.norm.weight" in weights), "model")
        self._layers = [_Layer(one, parts, f"{root}.layers.{at}") for at, one in enumerate(plan.layers)]
        self.mixers = [layer.mixer for layer in self._layers]
        self._norm = parts.norm(f"{root}.norm")
        if placement.shard.rank == 0:  # the others are sent embeddings, and draw no tokens
            self._load_vocabulary(weights, root)

    def _load_vocabulary(self, weights: Weights, root: str) -> None:
        plan, embedding = self.plan, f"{root}.embed_tokens"
        self._embedding = weights.table(embedding, plan.vocab_size, plan.hidden_size)
        # As in transformers, which can save a head of its own under a config that calls it tied.
        is_tied = plan.ties_head and not weights.differ(_HEADS[root], embedding, *self._embedding.shape)
        layer, table = (embedding, self._embedding) if is_tied else (_HEADS[root], None)
        self.head = weights.head(layer, plan.vocab_size, plan.hidden_size, table)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self._embedding.index_select(0, token_ids).to(self._activation_dtype)
        return rows if self.plan.embedding_scale == 1 else rows.mul_(self.plan.embedding_scale)

    def forward(self, residual: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        """From the tokens' embeddings, which it overwrites, to their last states. It writes their caches."""
        update = None
        for layer, cache in zip(self._layers, caches, strict=True):
            update = layer.forward(residual, update, cache, batches)
        return self._norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()


class _Layer:
    """Each block adds the last one's update to the residual as its norm reads it, and returns its own."""

    def __init__(self, plan: Layer, parts: Parts, name: str) -> None:
        first, second = f"{name}.input_layernorm", f"{name}.post_attention_layernorm"
        self._after_mixer = self._after_feed_forward = None
        if plan.norms_results:
            self._after_mixer, second = parts.norm(second), f"{name}.pre_feedforward_layernorm"
            self._after_feed_forward = parts.norm(f"{name}.post_feedforward_layernorm")
        self.mixer = (
            AttentionBlock(plan.mixer, parts, name, first)
            if isinstance(plan.mixer, Attention)
            else DeltaNetBlock(plan.mixer, parts, name, first)
        )
        self._mix = parts.added_up(self.mixer)
        self._feed_forward = parts.added_up(
            mlp_block(plan.feed_forward, parts, name, second)
            if isinstance(plan.feed_forward, Mlp)
            else experts_block(plan.feed_forward, parts, name, second)
        )

    def forward(self, residual: Tensor, update: Tensor | None, cache: LayerCache, batches: Batches) -> Tensor:
        mixed = _through(self._after_mixer, self._mix(residual, update, cache, batches))
        return _through(self._after_feed_forward, self._feed_forward(residual, mixed))


def _through(norm: NormedProduct | None, x: Tensor) -> Tensor:
    return norm(x, None) if norm else x
