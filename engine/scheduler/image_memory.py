"""Bounds what an engine holds for images: the pixels of prompts, and recent images' last embeddings."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from saltgate.engine.scheduler.fair_limit import FairLimit
from saltgate.engine.vision.plan import VisionPlan
from saltgate.engine.vision.processor import Tile

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_BYTES = 512 << 20
_PIXEL_BYTES_A_PROMPT = 64 << 20
_TAIL_BYTES = 128 << 20


def bytes_for_prompts(vision: VisionPlan) -> int:
    """The memory that all prompts share for their pixels, and for the tile that each is encoding."""
    largest = vision.processor.largest_tile
    one_prompt = max(_PIXEL_BYTES_A_PROMPT, _pixel_bytes(largest)) + vision.tower.held_bytes(largest)
    return max(_LEAST_BYTES, 2 * one_prompt)


class PixelMemory:
    """Lends that memory to owners in fair shares."""

    def __init__(self, vision: VisionPlan) -> None:
        self._vision = vision
        self._limit = FairLimit(bytes_for_prompts(vision))

    def tiles_at_once(self, tiles: Sequence[Tile]) -> int:
        """How many of the first of these tiles a prompt may hold the pixels of."""
        return max(1, bisect_right(list(accumulate(map(_pixel_bytes, tiles))), _PIXEL_BYTES_A_PROMPT))

    def take(self, owner: str, tiles: Sequence[Tile]) -> int:
        """Returns the bytes that were taken for a prompt with these tiles, or 0 if it must wait for room."""
        sizes = list(map(_pixel_bytes, tiles))
        pixels = max(*sizes, min(sum(sizes), _PIXEL_BYTES_A_PROMPT))
        amount = pixels + max(map(self._vision.tower.held_bytes, tiles))
        if not self._limit.has_room(owner, amount):
            return 0
        self._limit.take(owner, amount)
        return amount

    def give_back(self, owner: str, amount: int) -> None:
        self._limit.give_back(owner, amount)


class ImageTails:
    """The last `rows` embeddings of recent images. An owner that sends more displaces only its own.

    The cache holds whole blocks, so the next question about an image resumes a few tokens before its end.
    Without these, that would take decoding the image, and encoding its last tile.
    """

    def __init__(self, rows: int, vision: VisionPlan) -> None:
        self.rows = rows
        self._room = max(1, _TAIL_BYTES // (4 * rows * vision.tower.output_size))
        self._owners: dict[str, OrderedDict[tuple[bytes, bytes], Tensor]] = {}  # the least recent first

    def find(self, owner: str, salt: bytes, digest: bytes) -> "Tensor | None":
        if (salt, digest) not in (own := self._owners.get(owner, OrderedDict())):
            return None
        own.move_to_end((salt, digest))
        return own[salt, digest]

    def add(self, owner: str, salt: bytes, digest: bytes, tail: "Tensor") -> None:
        self._owners.setdefault(owner, OrderedDict())[salt, digest] = tail
        if sum(map(len, self._owners.values())) > self._room:
            fullest = max(self._owners, key=lambda one: len(self._owners[one]))
            self._owners[fullest].popitem(last=False)
            if not self._owners[fullest]:
                self.forget(fullest)

    def forget(self, owner: str) -> None:
        self._owners.pop(owner, None)


def _pixel_bytes(tile: Tile) -> int:
    return 3 * tile.width * tile.height
