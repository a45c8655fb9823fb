"""How a product is cut into programs. Few rows need many programs to keep the memory busy."""

from typing import NamedTuple

import triton

SMALLEST_DOT = 16  # tl.dot takes no side shorter than this
MOST_SPLITS = 32
_KEY_TILE_BYTES = 16 * 1024  # keys and values, twice over for pipelining, must fit in shared memory
_QUERY_TILE_BYTES = 32 * 1024  # and the queries beside them
MOST_SPLIT_TILES = 1024
MOST_FUSED_INT4_ROWS = 256  # beyond it, dequantizing once for cuBLAS is quicker than once for each tile


class Tiling(NamedTuple):
    rows: int
    channels: int
    splits: int  # programs that share a tile's columns
    warps: int
    stages: int
    step: int = 0  # columns at a time, where the format does not fix them

    def tiles(self, rows: int, outputs: int) -> int:
        return int(triton.cdiv(rows, self.rows) * triton.cdiv(outputs, self.channels))


def height(rows: int) -> int:
    """The height of a tile for a product of so many rows."""
    return 16 if rows <= 16 else 32 if rows <= 32 else 64 if rows <= 128 else 128


def for_plain(height: int, rows: int, outputs: int, itemsize: int, processors: int) -> Tiling:
    if height == 128:
        return Tiling(128, 128, 1, 8, 3, 128 // itemsize)
    return _spread(Tiling(height, 64, 1, 4, 3, 256 // itemsize), rows, outputs, processors)


def for_int4(height: int, rows: int, outputs: int, processors: int) -> Tiling:
    return _spread(Tiling(height, 64, 1, 4, 3 if height <= 32 else 2), rows, outputs, 2 * processors)


def _spread(tiling: Tiling, rows: int, outputs: int, programs: int) -> Tiling:
    """Splits a tiling's columns until it has about so many `programs`."""
    tiles, splits = tiling.tiles(rows, outputs), 1
    while 2 * splits * tiles <= min(programs, MOST_SPLIT_TILES) and splits < 8:
        splits *= 2
    return tiling._replace(splits=splits)


class AttentionTiling(NamedTuple):
    rows: int
    keys: int  # at a time
    splits: int  # programs that share a sequence's context
    warps: int
    stages: int


def for_attention(
    tokens: int,
    sequences: int,
    kv_heads: int,
    group: int,
    head_bytes: int,
    window: int | None,
    processors: int,
) -> AttentionTiling:
    keys = min(max(_KEY_TILE_BYTES // head_bytes, SMALLEST_DOT), 64)
    rows = SMALLEST_DOT
    if tokens * group > sequences * SMALLEST_DOT:
        rows = min(max(_QUERY_TILE_BYTES // head_bytes, SMALLEST_DOT), 64)
    splits = 2 * processors // (sequences * kv_heads) if tokens == sequences else 1
    if window is not None:
        splits = min(splits, triton.cdiv(window, keys))
    return AttentionTiling(rows, keys, min(max(splits, 1), MOST_SPLITS), 4, 2)
