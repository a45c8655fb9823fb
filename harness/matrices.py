"""Rounds matrices to the formats that the engine only reads."""

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.fp8 import Fp8Blocks, to_fp8
from saltgate.engine.formats.int4 import packed
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.formats.sizes import MXFP4_GROUP

_BETWEEN_E2M1_NUMBERS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)


def to_block_fp8(matrix: Tensor, group: int = 128) -> Fp8Blocks:
    """Each row is a row of blocks, so that a scale which is taken from another row shows."""
    (rows, columns), (values, scales) = matrix.shape, to_fp8(_in_groups(matrix, group).flatten(0, 1))
    return Fp8Blocks(values.view(rows, -1)[:, :columns].contiguous(), scales.view(rows, -1), group)


def to_mxfp4(matrix: Tensor) -> Mxfp4Groups:
    groups = _in_groups(matrix, MXFP4_GROUP)
    exponents = groups.abs().amax(-1).clamp(min=1e-30).log2().floor() - 2
    magnitudes = groups.abs() / exponents.exp2()[..., None]
    codes = torch.bucketize(magnitudes, groups.new_tensor(_BETWEEN_E2M1_NUMBERS), out_int32=True)
    return Mxfp4Groups(packed(codes | (groups < 0).int() << 3), (exponents + 127).byte())


def _in_groups(matrix: Tensor, size: int) -> Tensor:
    return functional.pad(matrix.float(), (0, -matrix.shape[1] % size)).view(len(matrix), -1, size)
