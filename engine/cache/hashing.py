"""Names for blocks of tokens: a SHA-256 chain that starts from the salt and the model."""

import hashlib
from array import array
from collections.abc import Iterable

from saltgate.engine.vision.tiles import PromptTile, identities_by_block


class HashChain:
    """The hashes of one growing sequence's whole blocks. Each covers everything before it too."""

    def __init__(
        self, salt: bytes, model_identity: bytes, block_size: int, tiles: Iterable[PromptTile] = ()
    ) -> None:
        # Each part is hashed alone first, so that no two different pairs can spell the same bytes.
        self._last = _digest(_digest(salt) + _digest(model_identity))
        self._block_size = block_size
        self._images = identities_by_block(tiles, block_size)
        self._hashes: list[bytes] = []

    def blocks(self, tokens: list[int], start: int, stop: int) -> list[bytes]:
        """The hashes of blocks `start` to `stop` of `tokens`, which may only have grown since last time."""
        for index in range(len(self._hashes), stop):
            block = tokens[index * self._block_size : (index + 1) * self._block_size]
            self._last = _digest(self._last + array("I", block).tobytes() + self._images.get(index, b""))
            self._hashes.append(self._last)
        return self._hashes[start:stop]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
