"""Some rows or columns of a matrix, in whatever format it has."""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

import torch
from torch import Tensor

from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import Fp8Blocks, Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.formats.sizes import LEAST_GROUP, MXFP4_GROUP
from saltgate.engine.weights.published import Matrix

_Kind = TypeVar("_Kind", bound=Matrix)


@dataclass(frozen=True)
class MatrixShard:
    """The part of a matrix that one rank keeps. `rows` ascend, and `suffix` sets it apart in the store."""

    suffix: str = ""
    rows: Tensor | None = None
    columns: range | None = None

    @property
    def has_bias(self) -> bool:
        """Whether this shard adds the bias. Products of columns are summed, so only the first does."""
        return self.columns is None or self.columns.start == 0

    def within(self, start: int, stop: int) -> Self:
        """The shard of one layer of a joined matrix, which has the rows from `start` to `stop`."""
        if self.rows is None:
            return self
        return replace(self, rows=self.rows[(self.rows >= start) & (self.rows < stop)] - start)

    def of(self, whole: _Kind) -> _Kind:
        if self.columns is None:
            return whole if self.rows is None else rows_of(whole, self.rows)
        return cast(_Kind, _columns_of(whole, self.columns))


WHOLE = MatrixShard()


def rows_of(whole: _Kind, rows: Tensor) -> _Kind:
    picked: Matrix
    match whole:
        case Fp8Rows() | Mxfp4Groups():
            picked = type(whole)(*(part[rows] for part in whole))
        case Fp8Blocks(values, scales, group):
            picked = Fp8Blocks(values[rows], scales[rows], group)
        case Int4Groups(values, scales, zeros, order):
            picked = Int4Groups(values[rows], scales[rows], zeros[rows], order)
        case _:
            picked = cast(Tensor, whole)[rows]
    return cast(_Kind, picked)


def _columns_of(whole: Matrix, columns: range) -> Matrix:
    """Columns past the range's end are harmless in its last group, where the input is padded with zeros."""
    start, stop = columns.start, columns.stop
    if isinstance(whole, Tensor):
        return whole[:, start:stop]
    if isinstance(whole, Fp8Rows):
        return Fp8Rows(whole.values[:, start:stop], whole.scales)
    if isinstance(whole, Int4Groups):
        return _int4_columns_of(whole, start, stop)
    if start % LEAST_GROUP:  # no group that the kernels take begins there
        return whole.dense(stop)[:, start:]
    if isinstance(whole, Fp8Blocks):
        group = math.gcd(start, whole.group)
        scales = whole.scales[:, torch.arange(start, stop, group) // whole.group]
        return Fp8Blocks(whole.values[:, start:stop], scales, group)
    first, last = start // MXFP4_GROUP, -(-stop // MXFP4_GROUP)
    return Mxfp4Groups(whole.values[:, start // 2 : last * MXFP4_GROUP // 2], whole.exponents[:, first:last])


def _int4_columns_of(whole: Int4Groups, start: int, stop: int) -> Int4Groups:
    if whole.order is not None:
        raise _cannot_split("they are in act-order, so each group has columns of every rank")
    if start % LEAST_GROUP:
        raise _cannot_split(f"a rank's columns would begin at {start}, which is no multiple of {LEAST_GROUP}")
    group = LEAST_GROUP if start % whole.group else whole.group
    first, last = start // group, -(-stop // group)
    scales, zeros = (
        one.repeat_interleave(whole.group // group, dim=1)[:, first:last].contiguous()
        for one in (whole.scales, whole.zeros)
    )
    return Int4Groups(whole.values[:, start // 2 : last * group // 2].contiguous(), scales, zeros)


def _cannot_split(cause: str) -> ModelError:
    return ModelError(
        f"these int4 weights cannot be split among ranks: {cause}; use --quantization int8, or "
        "--tensor-parallel-size 1"
    )
