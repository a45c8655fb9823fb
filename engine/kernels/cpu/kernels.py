from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu import _native
from engine.kernels.int8 import Int8Rows
from engine.kernels.layout import Batch, PagedKV
from engine.kernels.reference import Kernels, Product

instruction_sets = _native.instruction_sets

_NAMES = {"avx512_vnni": "AVX-512 VNNI", "avx2": "AVX2", "portable": "portable code"}
_ELEMENTS = {
    torch.float32: _native.Element.float32,
    torch.float16: _native.Element.float16,
    torch.bfloat16: _native.Element.bfloat16,
}


@dataclass(frozen=True, slots=True)
class _NativeKV(PagedKV):
    native: _native.PagedKV


class CpuKernels(Kernels):
    """Activations are float32. Products of weights that are not quantized are left to torch."""

    has_own_threads = True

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

    def int8_product(self, weight: Int8Rows) -> Product:
        return _PackedProduct(self._native, weight)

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


class _PackedProduct:
    """Holds int8 weights in panels of 32 outputs by 4 inputs, the order in which the kernels read them."""

    def __init__(self, kernels: _native.Kernels, weight: Int8Rows) -> None:
        self._kernels = kernels
        self._outputs, self._depth = weight.values.shape
        padded = functional.pad(weight.values, (0, 0, 0, -self._outputs % _native.PANEL_WIDTH))
        panels = padded.view(torch.int32).view(-1, _native.PANEL_WIDTH, self._depth // 4).transpose(1, 2)
        self._tensors = panels.contiguous(), weight.scales, weight.values.sum(1, dtype=torch.int32)
        packed, scales, sums = (tensor.data_ptr() for tensor in self._tensors)
        self._weights = _native.PackedWeights(packed, scales, sums, self._outputs, self._depth)

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._depth:
            x = functional.pad(x, (0, self._depth - inputs))
        output = x.new_empty(rows, self._outputs)
        self._kernels.int8_product(self._weights, _address(x), rows, output.data_ptr())
        return output


def _address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C++ kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()
