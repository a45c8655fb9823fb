"""Where RoPE places the tokens of a prompt whose images have rows and columns, as Qwen's M-RoPE has it."""

from collections.abc import Iterable

Positions = tuple[list[int], list[int], list[int]]
"""Each token's position in time, its row and its column."""


def rope_positions(runs: Iterable[tuple[int, int, int]], start: int, stop: int) -> Positions:
    """The positions of the tokens from `start` to `stop`. `runs` has each tile's offset, rows and columns.

    Text advances along all three axes at once. A tile has one time, from which its rows and columns count,
    and the text after it goes on from the end of its longer side.
    """
    positions: Positions = [], [], []
    at, shift = start, 0
    for offset, rows, columns in runs:
        if offset >= stop:
            break
        end, origin = offset + rows * columns, offset + shift
        if end > start:
            text = range(at + shift, origin)
            cells = range(max(at, offset) - offset, min(end, stop) - offset)
            positions[0].extend([*text, *(origin for _ in cells)])
            positions[1].extend([*text, *(origin + cell // columns for cell in cells)])
            positions[2].extend([*text, *(origin + cell % columns for cell in cells)])
            at = end
        shift += max(rows, columns) - rows * columns
    for axis in positions:
        axis.extend(range(at + shift, stop + shift))
    return positions
