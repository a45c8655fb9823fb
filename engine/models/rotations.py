"""RoPE's table of rotations, with linear, Llama 3, YaRN and proportional scaling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from saltgate.engine.kernels.layout import AttentionBatch
from saltgate.engine.models.rope import QueryGrowth, Rope


class LayerRotations:
    """A `rotation_table`, and the axis of an image that each pair of its channels follows."""

    def __init__(self, table: Tensor, axes: list[int]) -> None:
        self._table = table
        self._axes = torch.tensor(axes * 2, device=table.device)

    def for_step(self, batch: AttentionBatch) -> tuple[Tensor, AttentionBatch]:
        """The table and the batch for `rope_and_store`, which takes one row of the table for each token.

        In a step with positions along three axes, each token gets a row that is put together from three.
        """
        if (positions := batch.rope_positions) is None or positions.ndim == 1:
            return self._table, batch
        table = self._table.gather(0, positions.T[:, self._axes].long())
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return table, replace(batch, rope_positions=rows)


def layer_rotations(
    rope: Rope | None, head_size: int, positions: int, device: torch.device
) -> LayerRotations:
    if rope is None:  # one pair of channels is turned by no angle, so the kernels need no case for it
        return LayerRotations(torch.tensor([1.0, 0.0], device=device).repeat(positions, 1), [0])
    return LayerRotations(rotation_table(rope, head_size, positions).to(device), rope.axes(head_size))


def rotation_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """Float32 [positions, turned channels]: the cosines of each position's angles, then their sines."""
    channels = rope.turned_channels(head_size)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, channels, 2).float() / channels)
    kept = _kept(rope, frequencies)
    scaled = kept * frequencies + (1 - kept) * frequencies / rope.factor
    if rope.rope_type == "proportional":
        scaled[int(head_size * rope.partial_rotary_factor) // 2 :] = 0
    angles = torch.outer(torch.arange(positions).float(), scaled)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(rope.magnitude)


def query_factors(growth: QueryGrowth, positions: int) -> Tensor:
    """Float32 [positions]."""
    return 1 + growth.rate * (torch.arange(positions) // growth.period).float().log1p()


def _kept(rope: Rope, frequencies: Tensor) -> Tensor:
    """How much of each frequency is kept: 0 for slow ones, which are stretched, up to 1 for fast ones."""
    context = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        return ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        # The pairs of channels that make so many turns in the original context.
        fast, slow = (
            pairs * math.log(context / (2 * math.pi * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - fast) / (slow - fast or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, rope.rope_type == "default")
