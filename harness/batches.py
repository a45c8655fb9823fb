"""Inputs for the kernels, shared by their tests and the GPU benchmark."""

import itertools
from typing import Any

import torch
from torch.nn.functional import pad

from saltgate.engine.kernels.layout import AttentionBatch, StateBatch

BLOCKS = 192


def batch_of(spans: list[tuple[int, int, int]], block_size: int, device: torch.device) -> AttentionBatch:
    """`spans` has a (sequence, start, stop) for each chunk. Blocks are scattered, the same way each time."""
    tables = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(0)).view(4, -1)
    tokens = [(sequence, position) for sequence, start, stop in spans for position in range(start, stop)]

    def tensor(values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    return AttentionBatch(
        positions=tensor([position for _, position in tokens]),
        slots=tensor(
            [tables[sequence, at // block_size] * block_size + at % block_size for sequence, at in tokens]
        ),
        query_starts=tensor([0, *itertools.accumulate(stop - start for _, start, stop in spans)]),
        context_lengths=tensor([stop for _, _, stop in spans]),
        block_tables=tensor(tables[[sequence for sequence, _, _ in spans]]),
    )


def state_batch_of(chunks: list[tuple[int, list[int]]], device: torch.device) -> StateBatch:
    """`chunks` has each sequence's source, and the targets of its tokens."""
    starts = [0, *itertools.accumulate(len(targets) for _, targets in chunks)]
    columns = starts, [source for source, _ in chunks], [one for _, targets in chunks for one in targets]
    return StateBatch(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))


def padded(batch: AttentionBatch, tokens: int, sequences: int) -> AttentionBatch:
    """The batch with so many more `tokens` and `sequences`, as a recorded step has it."""
    return AttentionBatch(
        positions=pad(batch.positions, (0, tokens)),
        slots=pad(batch.slots, (0, tokens), value=-1),
        query_starts=pad(batch.query_starts, (0, sequences), value=len(batch.positions)),
        context_lengths=pad(batch.context_lengths, (0, sequences)),
        block_tables=pad(batch.block_tables, (0, 0, 0, sequences), value=-1),
    )


def padded_states(batch: StateBatch, tokens: int, sequences: int) -> StateBatch:
    return StateBatch(
        pad(batch.query_starts, (0, sequences), value=len(batch.targets)),
        pad(batch.sources, (0, sequences), value=-1),
        pad(batch.targets, (0, tokens), value=-1),
    )
