"""The layer for multi-token prediction (MTP) that some checkpoints have. It imports no torch."""

from dataclasses import dataclass

from saltgate.engine.models.layers.layer import Layer


@dataclass(frozen=True, kw_only=True)
class PredictionLayer:
    """A decoder `layer`, and the names that it and the tensors around it have in a checkpoint.

    It shares the model's embeddings and head. Of several such layers, the first makes every draft.
    """

    layer: Layer
    name: str
    embedding_norm: str
    state_norm: str
    projection: str  # of the normed embedding and then the normed state, to the layer's input
    final_norm: str
