from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from engine.formats import kv as kv_formats
from engine.formats.fp8 import Fp8Rows
from engine.formats.hadamard import rotated
from engine.formats.int4 import Int4Groups
from engine.formats.int8 import Int8Rows, to_int8
from engine.formats.kv import KVTypes
from engine.kernels.layout import Batch, Draw, Heads, KVShape, PagedKV
from engine.kernels.reference.draw import token_from

Product = Callable[[Tensor], Tensor]
"""Multiplies [tokens, inputs] by a weight matrix that it holds, giving [tokens, outputs]."""

NormedProduct = Callable[[Tensor, Tensor | None], Tensor]
"""`add_rms_norm` of a residual and its update, and a product of that."""

Replay = Callable[[], None]
"""Does a recorded step again, on whatever its tensors hold by then."""

Recorder = Callable[[Callable[[], Tensor]], tuple[Tensor, Replay | None]]
"""Runs a step. With its result comes a quicker way to fill that again, if the kernels have one."""


class Kernels:
    """Every fused operation in plain torch. This defines them; faster kernels override them."""

    description = "torch reference operations"
    own_products: frozenset[str] = frozenset()  # formats of weights that need none of torch's threads
    has_fp8 = True
    most_recorded_rows = 0

    def free_rows(self, weight_format: str) -> float:
        """About how many rows a product can take before arithmetic costs more than reading the weights."""
        return 3

    def allocate_kv(self, shape: KVShape, types: KVTypes, device: torch.device) -> PagedKV:
        def heads(dtype: torch.dtype) -> Heads:
            width = kv_formats.stored_width(shape.head_size, dtype)
            scales = torch.empty(shape[:3], device=device) if kv_formats.is_narrow(dtype) else None
            return Heads(torch.empty(*shape[:3], width, dtype=dtype, device=device), scales)

        return PagedKV(shape, heads(types.keys), heads(types.values))

    def recorder(self) -> Recorder:
        """Its recordings may share memory, so a result holds only until the next replay of any of them."""
        return lambda step: (step(), None)

    def dense_product(self, weight: Tensor) -> Product:
        return lambda x: functional.linear(x.to(weight.dtype), weight).to(x.dtype)

    def int8_product(self, weight: Int8Rows) -> Product:
        # On a GPU, torch takes outputs only in eights, and only more than 16 rows.
        outputs = len(weight.values)
        padded, weight_scales = functional.pad(weight.values, (0, 0, 0, -outputs % 8)).T, weight.scales

        def product(x: Tensor) -> Tensor:
            values, scales = to_int8(x)
            if x.is_cuda:
                values = functional.pad(values, (0, 0, 0, max(0, 17 - len(x))))
            sums = torch._int_mm(values, padded)[: len(x), :outputs]
            return (sums * scales[:, None] * weight_scales).to(x.dtype)

        return product

    def fp8_product(self, weight: Fp8Rows) -> Product:
        """Other kernels may round the activations to fp8 as well."""
        return lambda x: (x.float() @ weight.dense(x.shape[1]).T).to(x.dtype)

    def int4_product(self, weight: Int4Groups) -> Product:
        """`weight` has no `order`. Other kernels may round each group of activations to int8."""
        return lambda x: (x.float() @ weight.dense(x.shape[1]).T).to(x.dtype)

    def after_norm(self, product: Product, weight: Tensor, epsilon: float) -> NormedProduct:
        return lambda residual, update: product(self.add_rms_norm(residual, update, weight, epsilon))

    def after_gate(self, product: Product) -> Product:
        return lambda gate_up: product(self.silu_gate(gate_up))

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
        _, kv_heads, _, head_size = kv.shape
        heads = qkv.view(len(qkv), -1, head_size)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
        first, second = heads[:, :-kv_heads].chunk(2, dim=-1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        if kv.keys.scales is not None:
            turned = rotated(turned, kv_formats.key_rotation_width(head_size))
        _store(turned[:, -kv_heads:], kv.keys, batch.slots)
        _store(heads[:, -kv_heads:], kv.values, batch.slots)
        return turned[:, :-kv_heads].to(qkv.dtype).contiguous()

    def attention(self, queries: Tensor, kv: PagedKV, batch: Batch, scale: float) -> Tensor:
        """Causal attention over each sequence's cached context, as [tokens, heads * head size]."""
        output = torch.empty_like(queries)
        starts = batch.query_starts.tolist()
        for index, length in enumerate(batch.context_lengths.tolist()):
            tokens = slice(starts[index], starts[index + 1])
            blocks = batch.block_tables[index, : -(-length // kv.shape.block_size)]
            keys, values = (
                _gathered(heads, blocks)[None, :, :length].to(queries.dtype).contiguous()
                for heads in (kv.keys, kv.values)
            )
            visible = torch.arange(length, device=queries.device) <= batch.positions[tokens, None]
            attended = functional.scaled_dot_product_attention(
                queries[tokens].transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
            )
            output[tokens] = attended[0].transpose(0, 1)
        return output.flatten(1)

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token from each row of float32 `logits`, by its row of `draws`."""
        rows = zip(logits, draws.tolist(), strict=True)
        return torch.stack([token_from(row, Draw(*draw)) for row, draw in rows]).int()


def _store(new: Tensor, heads: Heads, slots: Tensor) -> None:
    block_size = heads.data.shape[2]
    blocks, offsets = slots // block_size, slots % block_size
    if heads.scales is not None:
        new, heads.scales[blocks, :, offsets] = kv_formats.narrowed(new.float(), heads.data.dtype)
    heads.data[blocks, :, offsets] = new.to(heads.data.dtype)


def _gathered(heads: Heads, blocks: Tensor) -> Tensor:
    """As [kv heads, tokens, head size]."""
    data = heads.data[blocks]
    if heads.scales is not None:
        data = kv_formats.widened(data, heads.scales[blocks])
    return data.transpose(0, 1).flatten(1, 2)
