"""The device's cache pages as bytes, for the tiers and KV transfer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.models.layers.base import LayerCache


class DevicePages:
    """Reads and writes the pages of one kind. A page has each layer's bytes, as the kernels lay them out."""

    def __init__(self, caches: Sequence[LayerCache], count: int) -> None:
        # A kind that no layer has gets a byte for each page, so that it is kept like any other.
        tensors = [one for cache in caches for one in cache] or [torch.zeros(count, 1).byte()]
        self.layout = " ".join(f"{one.dtype}{tuple(one.shape[1:])}{one.stride()}" for one in tensors)
        self._rows = [_as_rows(tensor) for tensor in tensors]
        self._widths = [rows.shape[1] for rows in self._rows]
        self.block_bytes = sum(self._widths)

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        index = self._index(blocks)
        batch = torch.cat([rows.index_select(0, index) for rows in self._rows], dim=1)
        return [block.tobytes() for block in batch.cpu().numpy()]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        stacked = torch.from_numpy(np.stack([np.frombuffer(data, np.uint8) for data in contents]))
        index = self._index(blocks)
        parts = torch.split(stacked.to(index.device), self._widths, dim=1)
        for rows, part in zip(self._rows, parts, strict=True):
            rows.index_copy_(0, index, part)

    def _index(self, blocks: Sequence[int]) -> Tensor:
        return torch.tensor(blocks, device=self._rows[0].device)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.as_strided((len(tensor), tensor.stride(0)), (tensor.stride(0), 1)).view(torch.uint8)
