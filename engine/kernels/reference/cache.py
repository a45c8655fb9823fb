"""RoPE, and writing and reading the heads of a paged cache."""

import torch
from torch import Tensor

from saltgate.engine.formats import kv as kv_formats
from saltgate.engine.formats.hadamard import rotated
from saltgate.engine.kernels.layout import AttentionBatch, Heads, PagedKV


def turned(heads: Tensor, rotations: Tensor) -> Tensor:
    """RoPE on [tokens, heads, head size], by each token's cosines and sines."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = torch.split(heads, [half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def turned_for_cache(heads: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
    """Keys as the cache is to hold them, or queries that are to meet such keys."""
    positions = batch.positions if batch.rope_positions is None else batch.rope_positions
    keys, width = turned(heads, rotations[positions]), kv_formats.key_rotation_width(heads.shape[-1])
    return keys if kv.keys.scales is None else rotated(keys, width)


def store(new: Tensor, heads: Heads, slots: Tensor) -> None:
    block_size, new, slots = heads.data.shape[2], new[slots >= 0], slots[slots >= 0]
    blocks, offsets = slots // block_size, slots % block_size
    if heads.scales is not None:
        new, heads.scales[blocks, :, offsets] = kv_formats.quantized(new.float(), heads.data.dtype)
    heads.data[blocks, :, offsets] = new.to(heads.data.dtype)


def gathered(heads: Heads, blocks: Tensor) -> Tensor:
    """The keys or values in `blocks`, as [kv heads, tokens, head size]."""
    data = heads.data[blocks]
    if heads.scales is not None:
        data = kv_formats.dequantized(data, heads.scales[blocks])
    return data.transpose(0, 1).flatten(1, 2)
