"""The data that every implementation of the kernels works on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_erf", "sigmoid"]  # gelu is the approximation by tanh
LEAST_TOTAL_SCORE = 1e-20  # added to the sum of a token's chosen scores, since sigmoids may all be 0


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """One step's tokens, sequence after sequence, and where their KV lives. All int32.

    The last two are for prompts with images, and `None` stands for `positions`. `last_visible` does not fall
    within a sequence, and lies between a token's own position and the sequence's last in this step.

    For the reference and for Triton, a step may be padded to the size of a recording. Tokens after the last
    sequence's have slot -1 and any position. Their results may be anything, and reach no other token's. Empty
    sequences have a context of 0. No table is read past its sequence's context.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    query_starts: Tensor  # [sequences + 1]: each sequence's first token in the batch
    context_lengths: Tensor  # [sequences]: with this step's tokens
    block_tables: Tensor  # [sequences, most blocks]
    rope_positions: Tensor | None = None  # [tokens]: each one's row in the table of rotations
    last_visible: Tensor | None = None  # [tokens]: the last position that each attends to


class PackedBatch(NamedTuple):
    """Whole sequences, one after another without padding. None is empty."""

    starts: Tensor  # int32 [sequences + 1]: each sequence's first token, and the count of tokens

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        return cls(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device))


class NodeThreads(NamedTuple):
    """So many of the C++ kernels' threads, bound to the CPUs of one NUMA node."""

    node: int
    threads: int
    cpus: frozenset[int]


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class StateBatch:
    """The slots that one step's recurrent states come from and go to. All int32.

    A target may be its own sequence's source. Otherwise no target is another's source, and none comes twice.
    It is padded like an `AttentionBatch`, with -1 for the sources and targets.
    """

    query_starts: Tensor  # [sequences + 1]
    sources: Tensor  # [sequences]: the state before its first token, or -1 for zeros
    targets: Tensor  # [tokens]: where the state after that token is saved, or -1


class RoutingRule(NamedTuple):
    """How a router's logits become a `Routing`.

    Experts are preferred by their scores plus their `corrections`, and the first wins a tie. Only those in
    the best `chosen_groups` stand, where a group is as good as its two best together. A chosen expert's
    weight is its score, without the correction, times its scale.
    """

    chosen: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True  # the chosen scores are divided by their sum
    groups: int = 1  # of neighbouring experts, equal in size
    chosen_groups: int = 1
    corrections: Tensor | None = None  # float32 [experts]
    scales: Tensor | None = None  # float32 [experts]


class Routing(NamedTuple):
    """Each token's experts, in order of preference."""

    experts: Tensor  # int32 [tokens, chosen]
    weights: Tensor  # float32 [tokens, chosen]


class WeightMemory(NamedTuple):
    """Where the weights of an offloaded model lie.

    `hold` gives the tensor that a product is to keep for some values, or `None` if they stay as usual. It may
    be in host memory, and an expert's may move between steps. `addresses_of` gives an int64 table on the
    device that has the address of each of some such tensors, wherever they move.
    """

    hold: Callable[[Tensor], Tensor | None]
    addresses_of: Callable[[Sequence[Tensor]], Tensor]


class KVShape(NamedTuple):
    """With a `latent_size`, there is one KV head. Its keys are RoPE keys, and its values are the latents."""

    blocks: int
    kv_heads: int
    block_size: int
    head_size: int
    latent_size: int = 0

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


class Heads(NamedTuple):
    """One layer's keys, or its values."""

    data: Tensor  # [blocks, kv heads, block size, a head's stored width]; its strides suit the kernels
    scales: Tensor | None  # float32 [blocks, kv heads, block size], for the quantized formats


@dataclass(frozen=True, slots=True)
class PagedKV:
    shape: KVShape
    keys: Heads
    values: Heads

    def __iter__(self) -> Iterator[Tensor]:
        return (one for one in (*self.keys, *self.values) if one is not None)


class DrawParams(NamedTuple):
    """How one row of logits becomes a token. The kernels get a float64 table with these columns."""

    temperature: float  # 0 takes the likeliest
    top_k: int  # 0 for no limit
    top_p: float
    min_p: float
    noise: float  # uniform in [0, 1)


class PenaltyParams(NamedTuple):
    """The penalties for one row of logits. The kernels get a float64 table that starts with these columns.

    The rest of its row are drafts, which count as tokens of the reply too, and then -1.
    """

    row: int
    counts_row: int
    distinct: int  # the tokens in that row of the counts, with any that only its drafts have
    repetition: float
    presence: float
    frequency: float

    @classmethod
    def with_drafts(cls, settings: Tensor) -> Iterator[tuple[Self, list[int]]]:
        size = len(cls._fields)
        for row in settings.tolist():
            yield cls(*row[:size]), [int(one) for one in row[size:] if one >= 0]
