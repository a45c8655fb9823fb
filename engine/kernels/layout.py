"""The data that every implementation of the kernels works on."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, sequence after sequence, and where their KV lives. All int32."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    query_starts: Tensor  # [sequences + 1]: each sequence's first token in the batch
    context_lengths: Tensor  # [sequences]: with this step's tokens
    block_tables: Tensor  # [sequences, most blocks]


@dataclass(frozen=True, slots=True)
class PagedKV:
    """One layer's cache. Both are [blocks, kv heads, block size, head size]; strides suit the kernels."""

    keys: Tensor
    values: Tensor
