"""What a model is made of, without torch. A family turns its config into a plan, and `Decoder` builds it."""

from dataclasses import dataclass, replace
from typing import Self

from saltgate.engine.cache.kinds import CacheKind
from saltgate.engine.devices.shard import Shard
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.sizes import KVFormats, PublishedFormat, bytes_of_a_weight, value_bytes
from saltgate.engine.models.layers.base import CacheSpec, Sublayer
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.layer_embeddings import LayerEmbeddings
from saltgate.engine.models.prediction import PredictionLayer
from saltgate.engine.offloading.budget import MatrixKind
from saltgate.engine.vision.plan import VisionPlan

_MOST_SUGGESTED_RANKS = 256


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """A model's layers and settings, from which it is checked and sized before its weights are fetched."""

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    positions: int
    dtype: str
    ties_head: bool
    norm_epsilon: float
    norm_offset: float = 0  # added to the weights of norms
    embedding_scale: float = 1
    layer_embeddings: LayerEmbeddings | None = None
    logit_scale: float = 1
    logit_cap: float | None = None  # which they approach by a tanh
    overflows_float16: bool = False  # its activations are too large for that type
    vision: VisionPlan | None = None
    prediction: PredictionLayer | None = None  # as the config has it, which the checkpoint may not

    def context(self, max_model_len: int | None) -> int:
        """The context length to serve. Raises `ModelError` if more is asked for than the model has."""
        if (max_model_len or 0) > self.positions:
            raise ModelError(
                f"max_model_len is {max_model_len}, but the model has only {self.positions} positions"
            )
        return max_model_len or self.positions

    def check_splits(self, ranks: int) -> None:
        """Raises `ModelError` unless every layer can be sharded among so many ranks."""
        if cause := self.why_not_split(ranks):
            sizes = ", ".join(
                str(one) for one in range(1, _MOST_SUGGESTED_RANKS + 1) if not self.why_not_split(one)
            )
            raise ModelError(f"tensor_parallel_size is {ranks}, but {cause}; this model can have {sizes}")

    def why_not_split(self, ranks: int) -> str | None:
        return next(filter(None, (one.why_not_split(ranks) for one in self._sublayers)), None)

    def sharded(self, shard: Shard) -> Self:
        """The part that one rank holds, for sizing. The vocabulary is all on the first rank.

        The vision tower is left out, as a model that has no room for it can do without.
        """
        layers = tuple(layer.sharded(shard) for layer in self.layers)
        return replace(self, layers=layers, vocab_size=0 if shard.rank else self.vocab_size, vision=None)

    def of_head(self, layer: Layer) -> Self:
        """The plan of a draft head that has this one `layer`, and the model's vocabulary."""
        return replace(self, layers=(layer,), vision=None, prediction=None)

    def weight_bytes(
        self, quantization: str, float_bytes: int, published: PublishedFormat | None = None
    ) -> int:
        """The memory for its weights, with the embedding table and a head that is at least int8."""
        table = self.vocab_size * self.hidden_size
        floats = sum(one.unquantized_weight_count(self.hidden_size) for one in self._sublayers)
        layers = sum(one.weight_count(self.hidden_size) for one in self._sublayers) - floats
        others = self.vision.tower.weight_bytes(quantization, float_bytes) if self.vision else 0
        others += floats * float_bytes
        if self.layer_embeddings and self.vocab_size:
            layers += self.hidden_size * self.layer_embeddings.width
            others += self.vocab_size * self.layer_embeddings.width * float_bytes
        head = table * float_bytes * (not self.ties_head) if quantization == "none" else table
        if published:
            experts = sum(one.expert_weight_count(self.hidden_size) for one in self._sublayers)
            kept = experts if published.is_for_experts_only else layers
            layers, others = layers - kept, others + int(kept * published.weight_bytes)
        return (
            others + int(layers * bytes_of_a_weight(quantization, float_bytes)) + table * float_bytes + head
        )

    def offloadable(
        self, quantization: str, float_bytes: int, published: PublishedFormat | None = None
    ) -> dict[MatrixKind, int]:
        """The most bytes that can be kept off the device: the layers' matrices, without their scales."""
        experts = sum(one.expert_weight_count(self.hidden_size) for one in self._sublayers)
        mixers = sum(one.mixer.weight_count(self.hidden_size) for one in self.layers)
        others = sum(one.weight_count(self.hidden_size) for one in self._sublayers) - experts - mixers
        mixers -= sum(one.mixer.unquantized_weight_count(self.hidden_size) for one in self.layers)
        of_experts = value_bytes(published.name if published else quantization, float_bytes)
        is_apart = published and published.is_for_experts_only
        of_others = value_bytes(quantization, float_bytes) if is_apart else of_experts
        return {
            "experts": int(experts * of_experts),
            "feed_forward": int(others * of_others),
            "mixer": int(mixers * of_others),
        }

    def longest_chunk(self, token_budget: int) -> int:
        """The most tokens of one sequence in a step. A tile that cannot be divided may exceed the budget."""
        if self.vision and self.vision.is_bidirectional:
            return token_budget + self.vision.processor.largest_tile.tokens
        return token_budget

    def cache_specs(self, shard: Shard) -> list[CacheSpec]:
        """One rank's part of each layer's cache."""
        return [layer.mixer.sharded(shard).cache for layer in self.layers]

    def page_bytes(self, block_size: int, formats: KVFormats, ranks: int = 1) -> dict[CacheKind, int]:
        """The size of a page of each kind of cache, with every layer's and every rank's part."""
        sizes = dict.fromkeys(self.cache_kinds, 0)
        for cache in self.cache_specs(Shard(0, ranks)):
            sizes[cache.kind] += ranks * cache.page_bytes(block_size, formats)
        return sizes

    def multiplications(self, context: int) -> int:
        """The work for one token at the end of so long a context."""
        return self.active_weights + sum(one.mixer.context_multiplications(context) for one in self.layers)

    @property
    def active_weights(self) -> int:
        """The number of weights that each token is multiplied by."""
        layers = sum(one.active_weight_count(self.hidden_size) for one in self._sublayers)
        return layers + self.hidden_size * self.vocab_size

    @property
    def unshared_weights(self) -> float:
        """The share of the active weights that a second token in a step is likely to add to those read."""
        unshared = sum(one.unshared_weight_count(self.hidden_size) for one in self._sublayers)
        return unshared / self.active_weights

    @property
    def embedding_size(self) -> int:
        """The width of a text token's embedding: the residual, and then any inputs of single layers."""
        return self.hidden_size + (self.layer_embeddings.width if self.layer_embeddings else 0)

    @property
    def layer_input_size(self) -> int:
        """The width of one layer's input, in embeddings that are wider than the residual."""
        return self.layer_embeddings.size if self.layer_embeddings else self.hidden_size

    @property
    def cache_kinds(self) -> list[CacheKind]:
        """Its kinds of cache. Every model has "full", to count its tokens in and for a draft model."""
        return list(dict.fromkeys(["full", *(layer.mixer.cache.kind for layer in self.layers)]))

    @property
    def window(self) -> int:
        """The longest sliding window of any layer, or 0."""
        return max(layer.mixer.cache.window or 0 for layer in self.layers)

    @property
    def _sublayers(self) -> list[Sublayer]:
        return [one for layer in self.layers for one in layer.sublayers]
