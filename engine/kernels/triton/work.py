"""How a program finds its item of work, when only the device knows how many items each sequence has.

The host then sizes a launch by the step's padded counts alone, so one recording serves any mix of sequences.
"""

import triton
import triton.language as tl

_SEQUENCES_AT_ONCE = tl.constexpr(128)


@triton.jit
def owner_of(
    item: tl.tensor, sequence_count: tl.tensor, items_of: tl.constexpr, arguments: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that has `item`, or -1 if there are not so many, and the item's place among its own.

    `items_of(sequences, arguments)` counts each one's items. They are numbered from the last sequence back,
    since prompts come last in a step and take longest.
    """
    owner, place, passed = sequence_count - 1, item, item * 0 + _SEQUENCES_AT_ONCE
    while passed == _SEQUENCES_AT_ONCE:
        sequences = owner - tl.arange(0, _SEQUENCES_AT_ONCE)
        counts = items_of(tl.maximum(sequences, 0), arguments)
        is_passed = (sequences >= 0) & (tl.cumsum(counts, 0) <= place)
        passed = tl.sum(is_passed.to(tl.int32))
        owner -= passed
        place -= tl.sum(tl.where(is_passed, counts, 0))
    return owner, place


@triton.jit
def tokens_of(sequence: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first token in the step, and how many it has."""
    first = tl.load(starts + sequence)
    return first, tl.load(starts + sequence + 1) - first
