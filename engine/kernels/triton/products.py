"""Products with quantized weights, and with the stacked weights of experts.

The weights are each dot's left side, so that a batch of few rows wastes little of a tensor core's tile.
Given `experts`, the output has a row for each pair (see `experts.py`), and FANOUT pairs share a row of `x`.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.triton.cache import rounded
from saltgate.engine.kernels.triton.experts import tile_of_pairs
from saltgate.engine.kernels.triton.widening import from_e4m3, from_four_bits

_TILES_IN_A_BAND = tl.constexpr(8)


@triton.jit
def quantize_rows(
    x: tl.tensor,
    hadamard: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Quantizes a row to rotated int8, or to fp8. WIDTH is padded to DEPTH, which is at most RUNS of 64."""
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    columns = tl.arange(0, RUNS)[:, None] * 64 + run[None, :]
    own = tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0)
    if hadamard is not None:
        own = tl.dot(own, tl.load(hadamard + run[:, None] * 64 + run[None, :]), input_precision="ieee")
    wide = own.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide)), 1e-30) / (448 if hadamard is None else 127)
    scale += tl.sum(wide * 0)  # NaN if any value is, which a GPU's maximum passes over
    scaled = rounded(wide * (1 / scale), values.dtype.element_ty)
    tl.store(values + row * DEPTH + columns, scaled, columns < DEPTH)
    tl.store(scales + row, scale)


@triton.jit
def _own_tile(
    row_count: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix in the stack (or -1), its rows, which of those exist, and its output channels.

    Tiles go in bands of rows, so that neighbours share the L2 cache.
    """
    band_size: tl.constexpr = _TILES_IN_A_BAND * ((OUTPUTS + CHANNELS - 1) // CHANNELS)
    first, place = tl.program_id(0) // band_size * _TILES_IN_A_BAND, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(row_count, ROWS) - first, _TILES_IN_A_BAND)
    tile, channels = first + place % height, place // height * CHANNELS + tl.arange(0, CHANNELS)
    if experts is None:
        matrix, rows = tile * 0, tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < row_count
    else:
        matrix, rows = tile_of_pairs(tile, experts, members, ROWS)
        is_row = rows >= 0
    return matrix.to(tl.int64), rows[None, :], is_row[None, :], channels[:, None]


@triton.jit
def _start_of(matrix: tl.tensor, stack: tl.tensor, addresses: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a matrix's values are: in the `stack`, or at one of the `addresses`, which may be the host's."""
    if addresses is None:
        start = stack + matrix * SIZE
    else:
        start = tl.multiple_of(tl.load(addresses + matrix).to(stack.dtype), 16)
    return start


@triton.jit
def _sum_of_splits(
    sums: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether this is the last of its tile's programs to end, and if so all their sums, added in order."""
    is_last = tl.program_id(1) == 0
    if SPLITS > 1:
        size: tl.constexpr = sums.shape[0] * sums.shape[1]
        inside = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
        at = partials + tl.program_id(0) * (SPLITS * size) + inside
        tl.store(at + tl.program_id(1) * size, sums)
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == SPLITS - 1
        if is_last:
            tl.store(arrivals + tl.program_id(0), 0)  # for the next launch
            sums = tl.load(at, cache_modifier=".cg")
            for split in tl.static_range(1, SPLITS):
                sums += tl.load(at + split * size, cache_modifier=".cg")
    return is_last, sums


@triton.jit(do_not_specialize=["row_count"])
def plain_product(
    output: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    addresses: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FANOUT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Multiplies operands of one type, which needs no unpacking. Only int8 and fp8 have scales."""
    matrix, rows, is_row, channels = _own_tile(row_count, experts, members, OUTPUTS, ROWS, CHANNELS)
    if matrix < 0:
        return
    is_channel = channels < OUTPUTS
    own_weights = _start_of(matrix, weights, addresses, OUTPUTS * DEPTH)
    own_weights += tl.where(is_channel, channels, 0).to(tl.int64) * DEPTH
    own_x = x + (rows // FANOUT).to(tl.int64) * DEPTH
    sums = tl.zeros([CHANNELS, ROWS], tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, DEPTH, STEP * SPLITS):
        columns = start + tl.program_id(1) * STEP + tl.arange(0, STEP)
        if DEPTH % (STEP * SPLITS) == 0:
            left = tl.load(own_weights + columns[None, :])
            right = tl.load(own_x + columns[:, None], is_row, other=0.0)
        else:
            left = tl.load(own_weights + columns[None, :], columns[None, :] < DEPTH, other=0.0)
            right = tl.load(own_x + columns[:, None], is_row & (columns[:, None] < DEPTH), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)
    is_last, total = _sum_of_splits(sums.to(tl.float32), partials, arrivals, SPLITS)
    if is_last:
        if x_scales is not None:
            total *= tl.load(x_scales + rows // FANOUT, is_row)
            total *= tl.load(weight_scales + matrix * OUTPUTS + channels, is_channel)
        tl.store(output + rows.to(tl.int64) * OUTPUTS + channels, total, is_row & is_channel)


@triton.jit(do_not_specialize=["row_count"])
def block_fp8_product(
    output: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    addresses: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    FANOUT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Multiplies by fp8 weights, which it widens to the type of `x`. So it needs no fp8 in the GPU.

    `weights` are int8 [outputs, whole groups], and `scales` float32 [groups, outputs]. STEP divides GROUP.
    """
    matrix, rows, is_row, channels = _own_tile(row_count, experts, members, OUTPUTS, ROWS, CHANNELS)
    if matrix < 0:
        return
    groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    is_channel = channels < OUTPUTS
    own = tl.where(is_channel, channels, 0)
    own_weights = _start_of(matrix, weights, addresses, OUTPUTS * groups * GROUP)
    own_weights += own.to(tl.int64) * (groups * GROUP)
    own_scales = scales + matrix * (groups * OUTPUTS) + own
    own_x = x + (rows // FANOUT).to(tl.int64) * WIDTH
    sums = tl.zeros([CHANNELS, ROWS], tl.float32)
    for step in range(tl.program_id(1), (WIDTH + STEP - 1) // STEP, SPLITS):
        columns = step * STEP + tl.arange(0, STEP)
        left = from_e4m3(tl.load(own_weights + columns[None, :]), x.dtype.element_ty)
        right = tl.load(own_x + columns[:, None], is_row & (columns[:, None] < WIDTH), other=0.0)
        scale = tl.load(own_scales + step * STEP // GROUP * OUTPUTS)
        sums += tl.dot(left, right, input_precision="ieee") * scale
    is_last, total = _sum_of_splits(sums, partials, arrivals, SPLITS)
    if is_last:
        tl.store(output + rows.to(tl.int64) * OUTPUTS + channels, total, is_row & is_channel)


@triton.jit(do_not_specialize=["row_count"])
def int4_product(
    output: tl.tensor,
    x: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    addresses: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    FANOUT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Multiplies by int4 or MXFP4 weights, which it unpacks as it goes.

    `words` are int16 [quads of groups, outputs, GROUP]: each has a level from each of the four groups.
    `grids` are [groups, outputs], as `from_four_bits` takes them.
    """
    matrix, rows, is_row, channels = _own_tile(row_count, experts, members, OUTPUTS, ROWS, CHANNELS)
    if matrix < 0:
        return
    quads: tl.constexpr = (WIDTH + 4 * GROUP - 1) // (4 * GROUP)
    words = _start_of(matrix, words, addresses, quads * OUTPUTS * GROUP)
    grids += matrix * (quads * 4 * OUTPUTS)
    is_channel = channels < OUTPUTS
    own, in_group = tl.where(is_channel, channels, 0), tl.arange(0, GROUP)
    own_x = x + (rows // FANOUT).to(tl.int64) * WIDTH
    sums = tl.zeros([CHANNELS, ROWS], tl.float32)
    for quad in range(tl.program_id(1), quads, SPLITS):
        four = tl.load(words + (quad * OUTPUTS + own) * GROUP + in_group[None, :])
        for part in tl.static_range(4):
            grid = tl.load(grids + (quad * 4 + part) * OUTPUTS + own)
            left = from_four_bits(four, part, grid, x.dtype.element_ty)
            columns = (quad * 4 + part) * GROUP + in_group[:, None]
            right = tl.load(own_x + columns, is_row & (columns < WIDTH), other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
    is_last, total = _sum_of_splits(sums, partials, arrivals, SPLITS)
    if is_last:
        tl.store(output + rows.to(tl.int64) * OUTPUTS + channels, total, is_row & is_channel)


@triton.jit
def int4_to_dense(
    output: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    quad, in_group = tl.program_id(1), tl.arange(0, GROUP)[None, :]
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    four = tl.load(words + (quad * OUTPUTS + channels) * GROUP + in_group, channels < OUTPUTS)
    for part in tl.static_range(4):
        grid = tl.load(grids + (quad * 4 + part) * OUTPUTS + channels, channels < OUTPUTS)
        dense = from_four_bits(four, part, grid, output.dtype.element_ty)
        columns = (quad * 4 + part) * GROUP + in_group
        tl.store(output + channels * WIDTH + columns, dense, (channels < OUTPUTS) & (columns < WIDTH))
