"""How products and attention are cut into programs. Few rows need many programs to keep the memory busy."""

from typing import NamedTuple

import triton

SMALLEST_DOT = 16  # tl.dot takes no side shorter than this
_KEY_TILE_BYTES = 16 * 1024  # keys and values, twice over for pipelining, must fit in shared memory
_QUERY_TILE_BYTES = 32 * 1024  # and the queries beside them
_MOST_PARTS = 64  # that one program merges in its registers
_KEYS_A_PROCESSOR = 256  # in the shortest context that is worth the whole GPU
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
    warps: int
    stages: int


def for_attention(head_bytes: int) -> AttentionTiling:
    rows, keys = (
        min(max(one // head_bytes, SMALLEST_DOT), 64) for one in (_QUERY_TILE_BYTES, _KEY_TILE_BYTES)
    )
    if keys * head_bytes > _KEY_TILE_BYTES:  # even the smallest tile leaves no room for pipelining
        return AttentionTiling(rows, keys, 8, 1)
    return AttentionTiling(rows, keys, 4 if keys > SMALLEST_DOT else 8, 2)  # wide sums need more registers


class ContextSplit(NamedTuple):
    """The limits within which `attention.division` cuts a context into parts."""

    most_parts: int
    split_rows: int  # a sequence's rows times its parts come to about this at most
    full_context: int  # from which on it has all the parts that it may


def for_context(tiling: AttentionTiling, kv_heads: int, processors: int) -> ContextSplit:
    """A lone token gets two programs a processor. Whole tiles get one, as their parts take more memory."""
    parts = min(triton.cdiv(2 * processors, kv_heads), _MOST_PARTS)
    return ContextSplit(parts, parts * tiling.rows // 2, _KEYS_A_PROCESSOR * processors)
