"""A few names for a prompt's prefixes, chosen so that two prompts which share a prefix share a name in it.

They are at each power of two, and at the last multiples of each before the end. So their number grows with
the length's logarithm, and what they miss of a shared prefix is a fraction of what comes after it.
"""

import hashlib
from array import array
from collections.abc import Iterable

LEFT, SOUGHT = 2, 8  # multiples of each power; looking costs less than storing

_MARK_BYTES = 12

Marks = dict[int, bytes]
"""By the length of the prefix, in tokens."""


def offsets_before(end: int, block_size: int, multiples: int) -> set[int]:
    blocks = end // block_size
    powers = [1 << exponent for exponent in range(blocks.bit_length())]
    counts = {(blocks // power - back) * power for power in powers for back in range(multiples)}
    return {count * block_size for count in (*counts, *powers) if count > 0}


def marks_of(tokens: list[int], salt: bytes, offsets: Iterable[int]) -> Marks:
    digest, marks, start = hashlib.sha256(salt), {}, 0
    for offset in sorted(offsets):
        digest.update(array("I", tokens[start:offset]))
        marks[offset], start = digest.digest()[:_MARK_BYTES], offset
    return marks
