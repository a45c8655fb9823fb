"""A decoder as the backbone of an embedding model."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from saltgate.engine.devices.copies import upload_indices
from saltgate.engine.devices.placement import Placement
from saltgate.engine.kernels.layout import AttentionBatch
from saltgate.engine.models.decoder import Decoder
from saltgate.engine.pooling.packing import PackedInputs, starts_of

_BLOCK_SIZE = 16


class CausalEncoder:
    """Runs whole inputs through a decoder's own layers.

    No later layer or step reads a layer's keys and values. So the layers share one step's scratch blocks, in
    which each overwrites what the one before it wrote.
    """

    def __init__(self, model: Decoder, placement: Placement, most_tokens: int, most_inputs: int) -> None:
        self._model = model
        self._device = placement.device
        self._kinds = model.plan.cache_kinds
        blocks = most_tokens // _BLOCK_SIZE + min(most_inputs, most_tokens)  # each input begins a new block
        scratch = {spec: spec.allocate(blocks, _BLOCK_SIZE, placement) for spec in set(model.cache_specs)}
        self._caches = [scratch[spec] for spec in model.cache_specs]

    @staticmethod
    def tensor_name(saved: str) -> str:
        """A tensor's name in a model with a head, which sentence-transformers does not save."""
        return saved if saved.startswith("model.") else f"model.{saved}"

    def __call__(self, inputs: PackedInputs) -> Iterator[Tensor]:
        block_counts = -(-inputs.lengths // _BLOCK_SIZE)
        bounds = starts_of(block_counts)
        slots = (bounds[:-1] * _BLOCK_SIZE).repeat(inputs.lengths) + inputs.positions
        tables = np.minimum(bounds[:-1, None] + np.arange(block_counts.max()), bounds[1:, None] - 1)
        lists = [inputs.token_ids, inputs.positions, slots, inputs.starts, inputs.lengths, tables.ravel()]
        token_ids, positions, on_device, starts, lengths, blocks = upload_indices(lists, self._device)
        batch = AttentionBatch(positions, on_device, starts, lengths, blocks.view(tables.shape))
        return self._model.layer_by_layer(
            self._model.embed(token_ids), dict.fromkeys(self._kinds, batch), self._caches
        )
