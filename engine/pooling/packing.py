"""One step's inputs, one after another without padding."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int32]


class PackedInputs(NamedTuple):
    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens]: within its own input
    lengths: Indices  # [inputs]
    starts: Indices  # [inputs + 1]: each one's first token, and the count of tokens
    second_starts: Indices  # [inputs]: the position at which a pair's second text begins

    @classmethod
    def of(cls, inputs: list[list[int]], second_starts: list[int]) -> Self:
        lengths = np.fromiter(map(len, inputs), np.int32)
        starts = starts_of(lengths)
        token_ids = np.fromiter(chain.from_iterable(inputs), np.int32, starts[-1])
        positions = np.arange(len(token_ids), dtype=np.int32) - starts[:-1].repeat(lengths)
        return cls(token_ids, positions, lengths, starts, np.array(second_starts, np.int32))


Backbone = Callable[[PackedInputs], Iterator[Tensor]]
"""Yields once after each layer. The last time, it gives the final hidden state of every token."""


def starts_of(lengths: Indices) -> Indices:
    return np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
