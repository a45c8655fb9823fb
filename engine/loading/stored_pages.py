"""Pages as the tiers and other engines get them, and the conversion of those in the nominal KV formats.

The nominal formats are those that the settings name, with `auto` as unquantized. They, and not the formats
that `auto` comes to, are part of the block hashes. So the blocks of an engine that did not quantize its cache
keep their names in one that does. Since a name then does not tell a page's formats, a page in any but the
nominal ones ends with theirs.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from saltgate.engine.devices.placement import Placement
from saltgate.engine.formats.hadamard import rotated
from saltgate.engine.formats.kv import key_rotation_width, quantized
from saltgate.engine.kernels.layout import Heads, PagedKV
from saltgate.engine.models.layers.base import CacheSpec, LayerCache
from saltgate.engine.runtime.pages import DevicePages, PageBytes


class StoredPages:
    """The `pages` of one kind, whose layers have the given `specs` on each rank."""

    on_write: Callable[[Sequence[int]], None] | None = None

    def __init__(
        self, pages: PageBytes, specs: Sequence[CacheSpec], block_size: int, placement: Placement
    ) -> None:
        self.block_bytes = pages.block_bytes
        self._pages = pages
        self._block_size = block_size
        self._placement, self._nominal_placement = placement, placement.with_nominal_kv()
        ranks, specs = pages.ranks, [spec for spec in specs if not spec.layers_back]
        self._runs = [(spec, len(list(run))) for spec, run in groupby(list(specs) * ranks)]
        nominal = DevicePages([spec.allocate(1, block_size, self._nominal_placement) for spec in specs], 1)
        self.nominal_layout = nominal.layout if ranks == 1 else f"{ranks} ranks of {nominal.layout}"
        self._nominal_bytes = nominal.block_bytes * ranks
        self._suffix = b"" if nominal.layout == pages.layout else " ".join(placement.kv_formats).encode()

    def read(self, blocks: Sequence[int]) -> list[bytes]:
        return [page + self._suffix for page in self._pages.read(blocks)]

    def write(self, blocks: Sequence[int], contents: Sequence[bytes]) -> None:
        if self.on_write:
            self.on_write(blocks)
        self._pages.write(blocks, [page.removesuffix(self._suffix) for page in contents])

    def converted(self, page: bytes) -> bytes | None:
        """A page from a file or a peer in this engine's formats, or `None` if it is in a third one."""
        if len(page) == self.block_bytes + len(self._suffix) and page.endswith(self._suffix):
            return page
        return self._from_nominal(page) if len(page) == self._nominal_bytes else None

    def _from_nominal(self, page: bytes) -> bytes:
        """Converts each run of equal layers at once, as if they were so many pages of one layer."""
        parts, start = [], 0
        for spec, count in self._runs:
            source = spec.allocate(count, self._block_size, self._nominal_placement)
            target = spec.allocate(count, self._block_size, self._placement)
            layers = DevicePages([source], count)
            size, stop = layers.block_bytes, start + count * layers.block_bytes
            layers.write(range(count), [page[at : at + size] for at in range(start, stop, size)])
            _copy_cache(source, target)
            parts += DevicePages([target], count).read(range(count))
            start = stop
        return b"".join([*parts, self._suffix])


def _copy_cache(source: LayerCache, target: LayerCache) -> None:
    if isinstance(source, PagedKV) and isinstance(target, PagedKV):
        _copy_heads(source.keys, target.keys, key_rotation_width(source.shape.head_size))
        _copy_heads(source.values, target.values, rotation_width=1)
    else:
        for old, new in zip(source, target, strict=True):
            new.copy_(old)


def _copy_heads(source: Heads, target: Heads, rotation_width: int) -> None:
    if source.data.dtype != target.data.dtype:
        floats = source.data.to(torch.float32, memory_format=torch.contiguous_format)
        turned = rotated(floats, rotation_width) if rotation_width > 1 else floats
        source = Heads(*quantized(turned, target.data.dtype))
    for old, new in zip(source, target, strict=True):
        if old is not None and new is not None:
            new.copy_(old)
