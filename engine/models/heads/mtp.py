"""A checkpoint's own layer for multi-token prediction, as a draft head."""

from torch import Tensor

from saltgate.engine.devices.placement import Placement
from saltgate.engine.models.decoder import Batches, Decoder, layer_builder
from saltgate.engine.models.heads.base import DraftHead
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.weights.weights import Weights


class MtpHead(DraftHead):
    """The states that it takes and gives are those after a final norm: the target's, and then its own."""

    usual_confidence = 0.85  # it was trained with the model, on all the same text

    def __init__(self, target: Decoder, weights: Weights, placement: Placement) -> None:
        prediction, hidden = target.plan.prediction, target.plan.hidden_size
        assert prediction
        self.plan = target.plan.of_head(prediction.layer)
        self._target = target
        self._kernels = placement.kernels
        self._cache_kind = prediction.layer.mixer.cache.kind
        builder = layer_builder(self.plan, weights, placement, target.max_length)
        self._embedding_norm = builder.norm(prediction.embedding_norm)
        self._state_norm = builder.norm(prediction.state_norm)
        self._projection = weights.linear({prediction.projection: hidden}, 2 * hidden)
        self._layer = prediction.layer.build(builder, prediction.name)
        self._final_norm = builder.norm(prediction.final_norm)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._target.embed(token_ids)

    def forward(self, inputs: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        kernels, hidden = self._kernels, self.plan.hidden_size
        embeddings = self._embedding_norm(kernels.columns(inputs, range(hidden)), None)
        states = self._state_norm(kernels.columns(inputs, range(hidden, 2 * hidden)), None)
        residual = self._projection(kernels.side_by_side(embeddings, states))
        update = self._layer(residual, None, caches[0], batches[self._cache_kind], None)
        return self._final_norm(residual, update)

    def logits(self, states: Tensor) -> Tensor:
        return self._target.logits(states)
