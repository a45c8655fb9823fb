"""A few hashes of a prompt's prefixes, chosen so that two prompts which share a prefix share a key in it.

They are at each power of two, and at the last multiples of each before the end. So their number grows with
the length's logarithm, and what they miss of a shared prefix is a fraction of what comes after it.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache

from saltgate.engine.vision.tiles import PromptTile

STORED, SOUGHT = 2, 8  # multiples of each power; looking costs less than storing

_KEY_BYTES = 12

PrefixKeys = dict[int, bytes]
"""The key of each prefix, by its length in tokens."""


def offsets_before(end: int, block_size: int, multiples: int) -> frozenset[int]:
    return _offsets(end // block_size, block_size, multiples)


@lru_cache(maxsize=1024)
def _offsets(blocks: int, block_size: int, multiples: int) -> frozenset[int]:
    powers = [1 << exponent for exponent in range(blocks.bit_length())]
    counts = {(blocks // power - back) * power for power in powers for back in range(multiples)}
    return frozenset(count * block_size for count in (*counts, *powers) if count > 0)


def prefix_keys(
    tokens: Sequence[int], salt: bytes, offsets: Iterable[int], tiles: Iterable[PromptTile] = ()
) -> PrefixKeys:
    digest, keys, start = hashlib.sha256(salt), {}, 0
    numbers = memoryview(tokens if isinstance(tokens, array) else array("I", tokens))
    identities, wanted = {tile.start + 1: tile.identity for tile in tiles}, set(offsets)
    for offset in sorted(wanted | identities.keys()):
        digest.update(numbers[start:offset])
        if offset in identities:
            digest.update(identities[offset])
        start = offset
        if offset in wanted:
            keys[offset] = digest.digest()[:_KEY_BYTES]
    return keys
