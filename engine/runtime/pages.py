"""The device's cache pages as bytes, for the tiers and KV transfer."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.devices.copies import CopyStream, upload
from saltgate.engine.models.layers.base import LayerCache


class PageBytes(Protocol):
    """Reads and writes the pages of one kind. A page has a part of equal size for each of so many `ranks`."""

    layout: str  # of one part
    block_bytes: int
    ranks: int

    def read(self, blocks: Sequence[int]) -> list[bytes]: ...
    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None: ...


class DevicePages:
    """The pages on one device. A page has each layer's bytes, as the kernels lay them out."""

    ranks = 1

    def __init__(self, caches: Sequence[LayerCache], count: int) -> None:
        # A kind that no layer has gets a byte for each page, so that it is kept like any other.
        tensors = [one for cache in caches for one in cache] or [torch.zeros(count, 1).byte()]
        self.layout = " ".join(f"{one.dtype}{tuple(one.shape[1:])}{one.stride()}" for one in tensors)
        self._rows = [_as_rows(tensor) for tensor in tensors]
        self._widths = [rows.shape[1] for rows in self._rows]
        self.block_bytes = sum(self._widths)
        self._device = tensors[0].device
        self._stream = CopyStream(self._device)

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        staged = self._staging(len(blocks))
        with self._stream.after_queued_steps():
            index = upload(blocks, torch.int64, self._device)
            batch = torch.cat([rows.index_select(0, index) for rows in self._rows], dim=1)
            staged.copy_(batch, non_blocking=True)
        return [block.tobytes() for block in staged.numpy()]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        staged = self._staging(len(blocks))
        np.stack([np.frombuffer(data, np.uint8) for data in contents], out=staged.numpy())
        with self._stream.after_queued_steps():
            index = upload(blocks, torch.int64, self._device)
            parts = torch.split(staged.to(self._device, non_blocking=True), self._widths, dim=1)
            for rows, part in zip(self._rows, parts, strict=True):
                rows.index_copy_(0, index, part)

    def _staging(self, count: int) -> Tensor:
        """Host memory for so many pages. A GPU copies beside its other work only if that is pinned."""
        return torch.empty(count, sum(self._widths), dtype=torch.uint8, pin_memory=self._stream.is_on_gpu)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.as_strided((len(tensor), tensor.stride(0)), (tensor.stride(0), 1)).view(torch.uint8)
