from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.int8 import Int8Rows, quantize
from engine.kernels.layout import Batch, PagedKV

Product = Callable[[Tensor], Tensor]
"""Multiplies [tokens, inputs] by a weight matrix that it holds, giving [tokens, outputs]."""

Replay = Callable[[], None]
"""Does a recorded step again, on whatever its tensors hold by then."""


class Kernels:
    """Every fused operation in plain torch. This defines them; faster kernels override them."""

    description = "torch reference operations"
    own_products: frozenset[str] = frozenset()  # formats of weights that need none of torch's threads

    def allocate_kv(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> PagedKV:
        return PagedKV(*(torch.empty(shape, dtype=dtype, device=device) for _ in range(2)))

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        """Run `step`. With its result comes a quicker way to fill that again, if these kernels have one."""
        return step(), None

    def dense_product(self, weight: Tensor) -> Product:
        return lambda x: functional.linear(x.to(weight.dtype), weight).to(x.dtype)

    def int8_product(self, weight: Int8Rows) -> Product:
        # On a GPU, torch takes outputs only in eights, and only more than 16 rows.
        outputs = len(weight.values)
        padded, weight_scales = functional.pad(weight.values, (0, 0, 0, -outputs % 8)).T, weight.scales

        def product(x: Tensor) -> Tensor:
            values, scales = quantize(x)
            if x.is_cuda:
                values = functional.pad(values, (0, 0, 0, max(0, 17 - len(x))))
            sums = torch._int_mm(values, padded)[: len(x), :outputs]
            return (sums * scales[:, None] * weight_scales).to(x.dtype)

        return product

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum, normalized."""
        if update is not None:
            residual += update
        wide = residual.float()
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(
            residual.dtype
        )

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: Batch) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv heads) * head size], and `rotations` is float32 [positions, head
        size], cosines then sines. The result is [tokens, heads, head size].
        """
        _, kv_heads, block_size, head_size = kv.keys.shape
        heads = qkv.view(len(qkv), -1, head_size)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
        first, second = heads[:, :-kv_heads].chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        blocks, offsets = batch.slots // block_size, batch.slots % block_size
        kv.keys[blocks, :, offsets] = rotated[:, -kv_heads:].to(kv.keys.dtype)
        kv.values[blocks, :, offsets] = heads[:, -kv_heads:].to(kv.values.dtype)
        return rotated[:, :-kv_heads].to(qkv.dtype).contiguous()

    def attention(self, queries: Tensor, kv: PagedKV, batch: Batch, scale: float) -> Tensor:
        """Causal attention over each sequence's cached context, as [tokens, heads * head size]."""
        output = torch.empty_like(queries)
        starts = batch.query_starts.tolist()
        for index, length in enumerate(batch.context_lengths.tolist()):
            tokens = slice(starts[index], starts[index + 1])
            blocks = batch.block_tables[index, : -(-length // kv.keys.shape[2])]
            keys, values = (
                part[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].to(queries.dtype).contiguous()
                for part in (kv.keys, kv.values)
            )
            visible = torch.arange(length, device=queries.device) <= batch.positions[tokens, None]
            attended = functional.scaled_dot_product_attention(
                queries[tokens].transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            output[tokens] = attended[0].transpose(0, 1)
        return output.flatten(1)
