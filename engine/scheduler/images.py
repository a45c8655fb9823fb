"""Schedules the encoding of a prompt's images, a layer of the tower at a time, within the steps' budget."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from saltgate.engine.messages import PixelsWanted
from saltgate.engine.scheduler.image_memory import ImageTails, PixelMemory
from saltgate.engine.vision.plan import VisionPlan
from saltgate.engine.vision.processor import Tile
from saltgate.engine.vision.tiles import PromptTile

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.vision.towers.base import Encoding


@dataclass
class ImageResources:
    """What all prompts with images share. The text model does `token_multiplications` for one token."""

    vision: VisionPlan
    token_multiplications: int
    memory: PixelMemory
    tails: ImageTails
    wanted: list[PixelsWanted] = field(default_factory=list)  # to be sent after this step

    def layer_cost(self, tile: Tile) -> int:
        """The tokens that are as much work as one layer of the tower is for this tile."""
        return math.ceil(self.vision.tower.layer_multiplications(tile) / self.token_multiplications)


class TileWork(NamedTuple):
    """So many more `layers` for one of a sequence's tiles, which are as much work as `cost` tokens."""

    images: "SequenceImages"
    tile_index: int
    layers: int
    is_last: bool
    cost: int


class Advance(NamedTuple):
    """A step's part of a prompt: `work` on tiles, then its tokens up to `stop`, for `spent` tokens."""

    work: list[TileWork]
    stop: int
    spent: int


class SequenceImages:
    """One sequence's tiles, from their pixels to their embeddings.

    Pixels are asked for only once the sequence is about to start, and only those that the cache does not make
    needless. It starts when they have come. One with more pixels than it may hold gets them in parts, and
    asks for each when it has encoded the one before.
    """

    def __init__(
        self,
        tiles: Sequence[PromptTile],
        resources: ImageResources,
        *,
        request_id: str,
        choice: int,
        owner: str,
        salt: bytes,
    ) -> None:
        self.tiles = tiles
        self.pixels: dict[int, bytes] = {}
        self.encoding: Encoding | None = None  # of the tile that is under way
        self.embeddings: dict[int, Tensor] = {}  # of each tile's last tokens, as many as are still needed
        self._resources = resources
        self._whose = request_id, choice
        self._owner, self._salt = owner, salt
        self._awaited: set[int] = set()
        self._held_bytes = 0
        self._next_tile = self._next_layer = 0  # to be scheduled
        self._saved = 0  # tokens of earlier steps, toward what is too large for one

    @property
    def awaits_pixels(self) -> bool:
        return bool(self._awaited)

    @property
    def has_memory(self) -> bool:
        return bool(self._held_bytes)

    def prepare(self, offset: int) -> bool:
        """Whether it can resume at `offset`. If not, it asks for pixels, unless there is no room for them."""
        if (first := self._first_to_encode(offset)) == len(self.tiles) or first in self.pixels:
            return True
        self.release()  # two that each held some and waited for more could wait for ever
        self._held_bytes = self._resources.memory.take(self._owner, [one.shape for one in self.tiles[first:]])
        if self._held_bytes:
            self._ask_from(first)
        return False

    def receive(self, index: int, pixels: bytes) -> None:
        if index in self._awaited:
            self._awaited.remove(index)
            self.pixels[index] = pixels

    def open(self, offset: int) -> None:
        """Starts at an `offset` for which it is prepared."""
        self._next_tile = self._first_after(offset)
        if (tail := self._tail_for(offset)) is not None:
            self.embeddings[self._next_tile] = tail
            self._next_tile += 1

    def cost_after(self, offset: int) -> int:
        """The tokens that are as much work as the encoding which is left, if it is at `offset`."""
        first = max(self._next_tile, self._first_to_encode(offset))
        costs = [self._resources.layer_cost(tile.shape) for tile in self.tiles[first:]]
        done = self._next_layer * sum(costs[:1]) + self._saved
        return max(0, self._resources.vision.tower.layers * sum(costs) - done)

    def advance(self, start: int, stop: int, room: int) -> Advance:
        """Spends `room` tokens on going from `start` toward `stop`, encoding each tile when it is reached.

        A layer cannot be divided, nor can a tile whose tokens attend both ways. Room that is too little for
        the next of those is spent all the same, and counts toward it in a later step.
        """
        work: list[TileWork] = []
        at, left = start, room + self._saved
        at_hand = max(self._next_tile, max(self.pixels, default=-1) + 1)  # the pixels of the rest are to come
        stop = self.tiles[at_hand].start if at_hand < len(self.tiles) else stop
        for end, index in self._segments(start, stop, at_hand):
            if index == self._next_tile and (layers := self._layers_within(left)):
                work.append(layers)
                left -= layers.cost
            is_whole = index is not None and self._resources.vision.is_bidirectional
            if index == self._next_tile or (is_whole and left < end - at):
                break
            count = min(end - at, left)
            at, left = at + count, left - count
            if at < end:
                break
        self._saved = left if at < stop else 0
        return Advance(work, at, room if at < stop else max(0, room - left))

    def finish_tile(self, index: int, embeddings: "Tensor") -> None:
        self.encoding, self.embeddings[index] = None, embeddings
        if (tile := self.tiles[index]).ends_image:
            tails = self._resources.tails
            tails.add(self._owner, self._salt, tile.digest, embeddings[-tails.rows :].to("cpu", copy=True))
        if (following := index + 1) < len(self.tiles) and following not in self.pixels:
            self._ask_from(following)

    def passed(self, offset: int) -> None:
        """Lets go of what only the tokens before `offset` needed."""
        for index in [index for index in self.embeddings if self.tiles[index].stop <= offset]:
            del self.embeddings[index]
        if self._held_bytes and offset >= self.tiles[-1].stop:
            self.release()

    def close(self) -> None:
        """Forgets how far it was. Its pixels stay, for when it starts again."""
        self.encoding, self.embeddings = None, {}
        self._next_tile = self._next_layer = self._saved = 0

    def release(self) -> None:
        self._resources.memory.give_back(self._owner, self._held_bytes)
        self.pixels, self._awaited, self._held_bytes = {}, set(), 0

    def _ask_from(self, first: int) -> None:
        """Asks for the pixels of as many tiles as it may hold, in place of those that it has."""
        count = self._resources.memory.tiles_at_once([tile.shape for tile in self.tiles[first:]])
        self.pixels, self._awaited = {}, set(wanted := range(first, first + count))
        self._resources.wanted.append(PixelsWanted(*self._whose, list(wanted)))

    def _first_after(self, offset: int) -> int:
        """The index of the first tile that has a token at `offset` or later."""
        return bisect_right(self.tiles, offset, key=lambda tile: tile.stop)

    def _tail_for(self, offset: int) -> "Tensor | None":
        """The embeddings that were kept of the first tile after `offset`, if they are all that it needs."""
        if (index := self._first_after(offset)) == len(self.tiles):
            return None
        tails, tile = self._resources.tails, self.tiles[index]
        is_enough = tile.stop - max(offset, tile.start) <= tails.rows
        return tails.find(self._owner, self._salt, tile.digest) if is_enough else None

    def _first_to_encode(self, offset: int) -> int:
        return self._first_after(offset) + (self._tail_for(offset) is not None)

    def _segments(self, start: int, stop: int, tile_count: int) -> Iterator[tuple[int, int | None]]:
        """Where each run of text and each tile after `start` ends, with the tile's index."""
        for index in range(self._first_after(start), tile_count):
            if (tile := self.tiles[index]).start > start:
                yield tile.start, None
            yield tile.stop, index
        yield stop, None

    def _layers_within(self, tokens: int) -> TileWork | None:
        index, all_layers = self._next_tile, self._resources.vision.tower.layers
        cost = self._resources.layer_cost(self.tiles[index].shape)
        if not (layers := min(all_layers - self._next_layer, tokens // cost)):
            return None
        finished, self._next_layer = divmod(self._next_layer + layers, all_layers)
        self._next_tile += finished
        return TileWork(self, index, layers, bool(finished), layers * cost)
