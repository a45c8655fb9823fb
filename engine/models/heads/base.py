"""What a kind of draft head must define."""

from abc import ABC, abstractmethod

from torch import Tensor

from saltgate.engine.models.decoder import Batches
from saltgate.engine.models.layers.base import LayerCache
from saltgate.engine.models.plan import ModelPlan


class DraftHead(ABC):
    """Its row at position `p` takes a state for `p` and the token at `p + 1`, and predicts the next token.

    The state is the target's where that has computed `p`, and otherwise the head's own result for `p - 1`.
    A head is never sharded.
    """

    plan: ModelPlan  # of its own layers, whose caches it is given, and its own vocabulary
    feature_layers: tuple[int, ...] = ()  # of the target
    token_ids: Tensor | None = None  # the target's int64 id for each logit, if the vocabulary is reduced
    usual_confidence = 0.6  # the chance of its drafts, until a reply's own show another

    def project(self, outputs: Tensor) -> Tensor:
        """The states for rows of the target's `outputs`, which are final states followed by any features."""
        return outputs

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """As [tokens, hidden size]."""

    @abstractmethod
    def forward(self, inputs: Tensor, batches: Batches, caches: list[LayerCache]) -> Tensor:
        """From rows of an embedding and then a state to the next states. It is recorded and replayed."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """Float32, from results of `forward`, which it must not change."""
