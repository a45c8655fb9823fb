"""Runs the scheduler's work on tiles through the vision tower."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload
from saltgate.engine.devices.placement import Placement
from saltgate.engine.scheduler.images import TileWork
from saltgate.engine.vision.plan import Normalization
from saltgate.engine.vision.processor import Tile
from saltgate.engine.vision.towers.base import Encoding, Tower


class TowerRunner:
    def __init__(self, tower: Tower, normalization: Normalization, placement: Placement) -> None:
        self._tower = tower
        self._device, self._dtype = placement.device, placement.activation_dtype
        self._scale = normalization.scale
        self._means, self._deviations = (
            torch.tensor(values, dtype=torch.float32, device=self._device).view(3, 1, 1)
            for values in (normalization.means, normalization.deviations)
        )

    @torch.inference_mode()
    def run(self, work: Iterable[TileWork]) -> None:
        """Returns once the device has done it, so that its time is counted in its own step."""
        for images, index, layers, is_last, _ in work:
            if images.encoding is None:
                pixels = self._normalized(images.pixels[index], images.tiles[index].shape)
                images.encoding = self._tower.encode(pixels)
            if is_last:
                images.finish_tile(index, _to_its_end(images.encoding))
            else:
                for _ in range(layers):
                    next(images.encoding)
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _normalized(self, pixels: bytes, tile: Tile) -> Tensor:
        rows = np.frombuffer(bytearray(pixels), np.uint8).reshape(tile.height, tile.width, 3)
        channels = upload(rows, torch.uint8, self._device).permute(2, 0, 1).contiguous().float()
        return channels.mul_(self._scale).sub_(self._means).div_(self._deviations).to(self._dtype)


def _to_its_end(encoding: Encoding) -> Tensor:
    try:
        while True:
            next(encoding)
    except StopIteration as end:
        embeddings: Tensor = end.value
        return embeddings
