"""A prompt's tiles. They go beside its token ids, so no prompt of token ids can pass for an image."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from saltgate.engine.vision.processor import Tile

_NO_TOKEN = b"\xff" * 4  # as a token id it is beyond every vocabulary


class PromptTile(NamedTuple):
    """A tile whose tokens begin at `start`. Its `digest` is a SHA-256 of all that decides its pixels."""

    start: int
    shape: Tile
    digest: bytes
    ends_image: bool = True

    @property
    def stop(self) -> int:
        return self.start + self.shape.tokens

    @property
    def identity(self) -> bytes:
        """What each hash of a prefix adds for the tile, from its first token on. No text hashes the same."""
        return _NO_TOKEN + self.start.to_bytes(4) + self.digest


def identities_by_block(tiles: Iterable[PromptTile], block_size: int) -> dict[int, bytes]:
    """The identities of the tiles that begin in each block, by the block's index."""
    identities: dict[int, bytes] = defaultdict(bytes)
    for tile in tiles:
        identities[tile.start // block_size] += tile.identity
    return dict(identities)
