from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu import _native, recording
from engine.kernels.int8 import Int8Rows
from engine.kernels.layout import Batch, PagedKV
from engine.kernels.reference import Kernels, Product, Replay

instruction_sets = _native.instruction_sets

_NAMES = {
    "avx512_vnni": "AVX-512 VNNI",
    "avx2": "AVX2",
    "arm_dotprod": "Arm dot product",
    "portable": "portable code",
}
_ELEMENTS = {
    torch.float32: _native.Element.float32,
    torch.float16: _native.Element.float16,
    torch.bfloat16: _native.Element.bfloat16,
}


@dataclass(frozen=True, slots=True)
class _NativeKV(PagedKV):
    native: _native.PagedKV


class CpuKernels(Kernels):
    """Activations are float32. Products of float16 and float32 weights are left to torch."""

    own_products = frozenset({"int8", "bfloat16"})

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.description = f"C++ kernels ({_NAMES[instruction_set]})"
        self._native = _native.Kernels(instruction_set, threads)
        self._last_batch: tuple[Batch, _native.Batch] | None = None

    def allocate_kv(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> PagedKV:
        blocks, kv_heads, block_size, head_size = shape
        keys = torch.empty(blocks, kv_heads, head_size, block_size, dtype=dtype).transpose(2, 3)
        values = torch.empty(shape, dtype=dtype)
        native = _native.PagedKV(
            keys.data_ptr(), values.data_ptr(), _ELEMENTS[dtype], kv_heads, block_size, head_size
        )
        return _NativeKV(keys, values, native)

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        return recording.record(self._native, step)

    def int8_product(self, weight: Int8Rows) -> Product:
        (outputs, depth), panels = weight.values.shape, _in_panels(weight.values)
        tensors = panels, weight.scales, weight.values.sum(1, dtype=torch.int32)
        packed, scales, sums = (tensor.data_ptr() for tensor in tensors)
        multiply = partial(
            self._native.int8_product, _native.PackedWeights(packed, scales, sums, outputs, depth)
        )
        return _PackedProduct(multiply, outputs, depth, tensors)

    def dense_product(self, weight: Tensor) -> Product:
        if weight.dtype is not torch.bfloat16:
            return super().dense_product(weight)
        even = functional.pad(weight, (0, weight.shape[1] % 2))
        (outputs, depth), panels = even.shape, _in_panels(even)
        multiply = partial(self._native.bfloat16_product, panels.data_ptr(), outputs, depth)
        return _PackedProduct(multiply, outputs, depth, (panels,))

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty_like(residual)
        added = 0 if update is None else _address(update)
        self._native.add_rms_norm(
            _address(residual), added, _address(weight), epsilon, rows, width, output.data_ptr()
        )
        return output

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        output = gate_up.new_empty(rows, both // 2)
        self._native.silu_gate(_address(gate_up), rows, both // 2, output.data_ptr())
        return output

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: Batch) -> Tensor:
        assert isinstance(kv, _NativeKV)
        tokens, width = qkv.shape
        _, kv_heads, _, head_size = kv.keys.shape
        heads = width // head_size - 2 * kv_heads
        queries = qkv.new_empty(tokens, heads, head_size)
        self._native.rope_and_store(
            _address(qkv),
            _address(rotations),
            heads,
            kv.native,
            self._native_batch(batch),
            queries.data_ptr(),
        )
        return queries

    def attention(self, queries: Tensor, kv: PagedKV, batch: Batch, scale: float) -> Tensor:
        assert isinstance(kv, _NativeKV)
        tokens, heads, head_size = queries.shape
        output = queries.new_empty(tokens, heads * head_size)
        self._native.attention(
            _address(queries), heads, kv.native, self._native_batch(batch), scale, output.data_ptr()
        )
        return output

    def _native_batch(self, batch: Batch) -> _native.Batch:
        # Every layer of a step is given the same batch.
        if self._last_batch is None or self._last_batch[0] is not batch:
            indices = (batch.positions, batch.slots, batch.query_starts, batch.block_tables)
            positions, slots, starts, tables = (_address(tensor, torch.int32) for tensor in indices)
            sequences, width = batch.block_tables.shape
            native = _native.Batch(positions, slots, starts, tables, len(batch.positions), sequences, width)
            self._last_batch = batch, native
        return self._last_batch[1]


@dataclass(frozen=True, slots=True)
class _PackedProduct:
    """`multiply` knows the `tensors` only by their addresses, so they are kept alive here."""

    multiply: Callable[[int, int, int], None]
    outputs: int
    depth: int
    tensors: tuple[Tensor, ...]

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self.depth:
            x = functional.pad(x, (0, self.depth - inputs))
        output = x.new_empty(rows, self.outputs)
        self.multiply(_address(x), rows, output.data_ptr())
        return output


def _in_panels(matrix: Tensor) -> Tensor:
    """In the order that the kernels read: four bytes of each of 32 outputs, then their next four."""
    words = functional.pad(matrix, (0, 0, 0, -len(matrix) % _native.PANEL_WIDTH)).view(torch.int32)
    return words.view(-1, _native.PANEL_WIDTH, words.shape[1]).transpose(1, 2).contiguous()


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C++ kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()
