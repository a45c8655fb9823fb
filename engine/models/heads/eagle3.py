"""An EAGLE-3 head: it projects the target's features to one state, which it joins with an embedding."""

import torch
from torch import Tensor

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.devices.placement import Placement
from saltgate.engine.errors import ModelError
from saltgate.engine.kernels.reference.kernels import Product
from saltgate.engine.models.builder import LayerBuilder
from saltgate.engine.models.decoder import Batches, Decoder, layer_builder
from saltgate.engine.models.heads.base import DraftHead
from saltgate.engine.models.heads.eagle3_plan import Eagle3Plan
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.weights.schemes import read_scheme
from saltgate.engine.weights.store import WeightStore
from saltgate.engine.weights.tensors import Tensors
from saltgate.engine.weights.weights import Weights


class Eagle3Head(DraftHead):
    """It uses the `target`'s embeddings and logits where its checkpoint has none."""

    def __init__(
        self,
        plan: Eagle3Plan,
        checkpoint: Checkpoint,
        target: Decoder,
        placement: Placement,
        store: WeightStore | None = None,
    ) -> None:
        self.plan = own = plan.own
        self.feature_layers = plan.feature_layers(target.plan)
        self._config = plan.config
        self._kernels = placement.kernels
        self._activation_dtype = placement.activation_dtype
        self._kinds = [layer.mixer.cache.kind for layer in own.layers]
        tensors = Tensors(checkpoint, renamed=_usual_name)
        weights = Weights(tensors, read_scheme(checkpoint), store, placement)
        builder = layer_builder(own, weights, placement, target.max_length)
        if own.vocab_size < plan.target_vocab_size:
            self.token_ids = _token_ids(tensors, plan).to(placement.device)
        self._project = self._build_projection(builder, plan.target_hidden_size)
        self._embedding = _embeddings(weights, plan, target)
        self._embedding_norm = builder.norm("layers.0.input_layernorm")
        self._state_norm = builder.norm("layers.0.hidden_norm")
        first, *later = own.layers
        self._attend = first.mixer.build(builder, "layers.0", "")
        self._feed_forward = first.feed_forward.build(
            builder, "layers.0", "layers.0.post_attention_layernorm"
        )
        self._later_layers = [layer.build(builder, f"layers.{at}") for at, layer in enumerate(later, 1)]
        self._norm = builder.norm("norm")
        self._head = self._build_head(weights, target)

    def project(self, outputs: Tensor) -> Tensor:
        return self._project(outputs)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, token_ids).to(self._activation_dtype)

    def forward(self, inputs: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        kernels, size = self._kernels, self.plan.hidden_size
        embeddings, states = (kernels.columns(inputs, range(at, at + size)) for at in (0, size))
        normed = self._state_norm(states, None)
        both = kernels.side_by_side(self._embedding_norm(embeddings, None), normed)
        residual = normed if self._config.norm_before_residual else states
        attended = self._attend(both, None, caches[0], batches[self._kinds[0]])
        update: Tensor | None = self._feed_forward(residual, attended)
        for at, layer in enumerate(self._later_layers, 1):
            update = layer(residual, update, caches[at], batches[self._kinds[at]], None)
        if self._config.norm_output:
            return self._norm(residual, update)
        return residual if update is None else kernels.add_and_scale(residual, update, 1)

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states if self._config.norm_output else self._norm(states, None)).float()

    def _build_projection(self, builder: LayerBuilder, size: int) -> Product:
        kernels, count, epsilon = self._kernels, len(self.feature_layers), builder.norm_epsilon
        product = builder.weights.linear({"fc": builder.hidden_size}, count * size)
        norms = None  # a row of weights for each part of the features that is normalized by itself
        if self._config.norm_before_fc:
            norms = builder.norm_weight("input_norm", count * size)[None]
        elif self._config.fc_norm:
            norms = torch.stack([builder.norm_weight(f"fc_norm.{at}", size) for at in range(count)])

        def project(outputs: Tensor) -> Tensor:
            features = kernels.columns(outputs, range(size, outputs.shape[1]))
            return product(features if norms is None else kernels.norm_heads(features, norms, epsilon))

        return project

    def _build_head(self, weights: Weights, target: Decoder) -> Product:
        own, token_ids = self.plan, self.token_ids
        if "lm_head.weight" in weights or own.hidden_size != target.plan.hidden_size:
            return weights.head("lm_head", own.vocab_size, own.hidden_size, None)
        return target.head if token_ids is None else lambda x: target.head(x).index_select(1, token_ids)


def _usual_name(saved: str) -> str:
    return saved.removeprefix("model.").replace("midlayer.", "layers.0.")


def _token_ids(tensors: Tensors, plan: Eagle3Plan) -> Tensor:
    """`d2t` has each draft token's distance to its id in the target's vocabulary."""
    count = plan.own.vocab_size
    token_ids = torch.arange(count) + tensors.read("d2t", (count,)).long()
    if token_ids.min() < 0 or token_ids.max() >= plan.target_vocab_size:
        raise ModelError("the head's d2t leads outside the model's vocabulary; it must hold offsets, not ids")
    return token_ids


def _embeddings(weights: Weights, plan: Eagle3Plan, target: Decoder) -> Tensor:
    if "embed_tokens.weight" not in weights and plan.own.hidden_size == target.plan.hidden_size:
        return target.embedding
    table = weights.table("embed_tokens", plan.target_vocab_size, plan.own.hidden_size)
    return target.embedding if table.equal(target.embedding) else table  # most are copies
