"""The layers, or some rows of them, that are joined into one product."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from torch import Tensor

from saltgate.engine.weights.published import Matrix
from saltgate.engine.weights.shards import MatrixShard, rows_of

_Rows = TypeVar("_Rows", bound=Matrix)


class RowSubset(NamedTuple):
    """Some `rows` of a layer that has `total`. `name` sets them apart in the store."""

    name: str
    rows: Tensor
    total: int


Outputs = Mapping[str, int | RowSubset]
"""Layers that share their input, each with its number of rows. Their outputs lie side by side."""


def stored_name(outputs: Outputs) -> str:
    layer, rows = next(iter(outputs.items()))
    return f"{layer}.{rows.name}" if isinstance(rows, RowSubset) else layer


def total_rows(rows: int | RowSubset) -> int:
    return rows.total if isinstance(rows, RowSubset) else rows


def picked(whole: _Rows, wanted: int | RowSubset) -> _Rows:
    return rows_of(whole, wanted.rows) if isinstance(wanted, RowSubset) else whole


def sharded(parts: list[_Rows], shard: MatrixShard) -> list[_Rows]:
    """Each layer's part of a `shard` of the matrix that they make together."""
    heights = (len(part if isinstance(part, Tensor) else part[0]) for part in parts)
    bounds = pairwise(accumulate(heights, initial=0))
    return [shard.within(*rows).of(part) for part, rows in zip(parts, bounds, strict=True)]
