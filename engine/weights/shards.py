"""Some rows or columns of a matrix, in whatever format it has."""

from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

from torch import Tensor

from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.sizes import LEAST_INT4_GROUP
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
    if isinstance(whole, Int4Groups):
        picked: Matrix = Int4Groups(whole.values[rows], whole.scales[rows], whole.zeros[rows], whole.order)
    else:
        picked = (
            Fp8Rows(whole.values[rows], whole.scales[rows]) if isinstance(whole, Fp8Rows) else whole[rows]
        )
    return cast(_Kind, picked)


def _columns_of(whole: Matrix, columns: range) -> Matrix:
    start, stop = columns.start, columns.stop
    if isinstance(whole, Tensor):
        return whole[:, start:stop]
    if isinstance(whole, Fp8Rows):
        return Fp8Rows(whole.values[:, start:stop], whole.scales)
    if whole.order is not None:
        raise _cannot_split("they are in act-order, so each group has columns of every rank")
    if start % LEAST_INT4_GROUP:
        raise _cannot_split(
            f"a rank's columns would begin at {start}, which is no multiple of {LEAST_INT4_GROUP}"
        )
    group = LEAST_INT4_GROUP if start % whole.group else whole.group
    # Columns past `stop` are harmless in the last group, where the input is padded with zeros.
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
