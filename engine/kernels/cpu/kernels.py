"""The fused operations, as calls into the C++ module."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from saltgate.engine.formats.fp8 import FP8, Fp8Blocks, Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows
from saltgate.engine.formats.kv import INT4, KVTypes, is_quantized, stored_width
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.kernels.activations import ExpertActivation
from saltgate.engine.kernels.cpu import _native, experts, matrices, recording
from saltgate.engine.kernels.cpu.memory import HugePages, address, huge_empty
from saltgate.engine.kernels.cpu.penalties import penalize_row
from saltgate.engine.kernels.layout import (
    Activation,
    AttentionBatch,
    Heads,
    KVShape,
    LayerNorm,
    NodeThreads,
    PackedBatch,
    PagedKV,
    PenaltyParams,
    Routing,
    RoutingRule,
    StateBatch,
)
from saltgate.engine.kernels.reference.kernels import Kernels, Mixture, NormedProduct, Product, Recorder

instruction_sets, fault_of = _native.instruction_sets, cache(_native.fault_of)

_NAMES = {
    "amx": "AMX",
    "avx512_bf16": "AVX-512 VNNI and BF16",
    "avx512_vnni": "AVX-512 VNNI",
    "avx2": "AVX2",
    "arm_i8mm": "Arm i8mm and BF16",
    "arm_dotprod": "Arm dot product",
    "portable": "portable code",
}
# For int8. From the speeds of prefill and decode on two x86 cores; more cores for the same memory have more.
# Those of AMX, which is one tile's rows, and of Arm are estimates.
_FREE_ROWS = {
    "amx": 16,
    "avx512_bf16": 8,
    "avx512_vnni": 8,
    "avx2": 4.5,
    "arm_i8mm": 5,
    "arm_dotprod": 4,
    "portable": 1.5,
}
_ELEMENTS = {
    torch.float32: _native.Element.float32,
    torch.float16: _native.Element.float16,
    torch.bfloat16: _native.Element.bfloat16,
    FP8: _native.Element.fp8,
    torch.int8: _native.Element.int8,
    INT4: _native.Element.int4,
}


@dataclass(frozen=True, slots=True)
class _NativeKV(PagedKV):
    native: _native.PagedKV


class CpuKernels(Kernels):
    """Kernels for float32 activations. Products of float16 and float32 weights are left to torch."""

    own_products = frozenset({"int8", "int4", "fp8", "block-fp8", "mxfp4", "bfloat16"})
    most_recorded_rows = 32  # with more, the time in Python is nothing beside the products'

    def __init__(self, instruction_set: str, threads: int, nodes: Sequence[NodeThreads] = ()) -> None:
        self.instruction_set = instruction_set
        self.description = f"C++ kernels ({_NAMES[instruction_set]})"
        bound = [_native.NodeThreads(one.threads, list(one.cpus)) for one in nodes]
        self._native = _native.Kernels(instruction_set, threads, bound)
        self._node_numbers = [one.node for one in nodes]
        self._free_rows = _FREE_ROWS[instruction_set]
        self._recorder = recording.Recorder(self._native)
        self._memory = HugePages(threads, nodes)
        self._last_batch: tuple[AttentionBatch, _native.Batch] | None = None

    def free_rows(self, weight_format: str) -> float:
        if weight_format in ("int8", "int4", "mxfp4"):
            return self._free_rows * (1 if weight_format == "int8" else 0.65)
        return min(self._free_rows, super().free_rows(weight_format))

    def allocate_kv(self, shape: KVShape, types: KVTypes, device: torch.device) -> PagedKV:
        keys = self._allocate_heads(shape, shape.head_size, types.keys)
        values = self._allocate_heads(shape, shape.value_size, types.values)
        # So that one vector spans many tokens.
        across_tokens = keys.data.view(*shape[:2], -1, shape.block_size).transpose(2, 3)
        both = keys._replace(data=across_tokens), values
        native_keys, native_values = (
            _native.Heads(data.data_ptr(), 0 if scales is None else address(scales), _ELEMENTS[data.dtype])
            for data, scales in both
        )
        return _NativeKV(shape, *both, _native.PagedKV(native_keys, native_values, *shape[1:]))

    def _allocate_heads(self, shape: KVShape, size: int, dtype: torch.dtype) -> Heads:
        # A sequence's blocks are scattered, so with small pages each would cost a TLB miss.
        data = huge_empty((*shape[:3], stored_width(size, dtype)), dtype)
        heads = Heads(data, torch.empty(shape[:3]) if is_quantized(dtype) else None)
        for tensor in heads:
            if self._node_numbers and tensor is not None:  # any thread may come to read any block
                _native.interleave(tensor.data_ptr(), tensor.nbytes, self._node_numbers)
        return heads

    def loading(self) -> AbstractContextManager[None]:
        return self._memory.copying_in_background()

    def recorder(self) -> Recorder:
        return self._recorder.record

    def exchange(self, collective: Callable[[Tensor], None], x: Tensor) -> Tensor:
        self._recorder.call_between(collective, x)
        return x

    def int8_product(self, weight: Int8Rows) -> Product:
        return matrices.of_int8(self._native, self._copy_of, weight)

    def int4_product(self, weight: Int4Groups) -> Product:
        return matrices.of_int4(self._native, self._copy_of, weight)

    def fp8_product(self, weight: Fp8Rows) -> Product:
        return matrices.of_floats(self._native, self._copy_of, *weight)

    def block_fp8_product(self, weight: Fp8Blocks) -> Product:
        return matrices.of_block_fp8(self._native, self._copy_of, weight)

    def mxfp4_product(self, weight: Mxfp4Groups) -> Product:
        return matrices.of_mxfp4(self._native, self._copy_of, weight)

    def dense_product(self, weight: Tensor) -> Product:
        if weight.dtype is not torch.bfloat16:
            return super().dense_product(weight)
        return matrices.of_floats(self._native, self._copy_of, weight, None)

    def _copy_of(self, panels: Tensor) -> Tensor:
        return self._held(panels, otherwise=self._memory.copy_of)

    def wide_product(self, weight: Tensor) -> Product:
        # A float16 is exactly the sum of two bfloat16, and a float32 is to 16 bits.
        rounded = weight.bfloat16()
        first, remainder = self.dense_product(rounded), (weight.float() - rounded).bfloat16()
        if not remainder.any():
            return first
        second = self.dense_product(remainder)
        return lambda x: self.add_gated(first(x), second(x), None)

    def head_product(self, weights: Tensor) -> Product:
        if weights.dtype is not torch.bfloat16:
            return super().head_product(weights)
        return matrices.of_heads(self._native, self._copy_of, weights)

    def with_bias(self, product: Product, bias: Tensor) -> Product:
        fused = product.with_bias(bias) if isinstance(product, matrices.Matrix) else None
        return fused or super().with_bias(product, bias)

    def mlp(self, up: Product, activation: Activation, down: Product) -> Product:
        if isinstance(up, matrices.Matrix) and isinstance(down, matrices.Matrix):
            return partial(down.of_activated, up, _native.Activation[activation])
        return super().mlp(up, activation, down)

    def after_norm(self, product: Product, weight: Tensor, epsilon: float) -> NormedProduct:
        if isinstance(product, matrices.Matrix):
            return partial(product.of_normed, weight, epsilon)
        return super().after_norm(product, weight, epsilon)

    def after_gate(self, product: Product, activation: Activation) -> Product:
        if isinstance(product, matrices.Matrix):
            return partial(product.of_gated, _native.Activation[activation])
        return super().after_gate(product, activation)

    def mixture(
        self, gate_ups: Sequence[Product], downs: Sequence[Product], activation: ExpertActivation = "silu"
    ) -> Mixture:
        grouped = experts.grouped(self._native, gate_ups, downs, activation)
        return grouped or super().mixture(gate_ups, downs, activation)

    def route(self, logits: Tensor, rule: RoutingRule) -> Routing:
        return experts.route(self._native, logits, rule)

    def count_experts(self, routing: Routing, counters: Tensor) -> None:
        self._native.count_experts(
            experts.native_routing(routing), len(counters), address(counters, torch.int64)
        )

    def add_gated(self, total: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
        self._native.add_gated(address(total), address(x), 0 if logits is None else address(logits), *x.shape)
        return total

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        self._native.add_bias(address(x), address(bias), *x.shape)
        return x

    def add_and_scale(self, residual: Tensor, update: Tensor, factor: float) -> Tensor:
        rows, width = residual.shape
        self._native.add_and_scale(address(residual), address(update), factor, rows, width)
        return residual

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor) -> Tensor:
        inputs = address(x), address(factors), address(indices, torch.int32)
        self._native.scale_rows(*inputs, len(x), math.prod(x.shape[1:]))
        return x

    def columns(self, x: Tensor, *ranges: range) -> Tensor:
        (rows, stride), width = x.shape, sum(map(len, ranges))
        output = x.new_empty(rows, width)
        target = output.data_ptr()
        for one in ranges:
            source = address(x) + one.start * x.itemsize
            self._native.copy_columns(source, stride, rows, len(one), target, width)
            target += len(one) * x.itemsize
        return output

    def side_by_side(self, *matrices: Tensor) -> Tensor:
        rows, width = len(matrices[0]), sum(one.shape[1] for one in matrices)
        output = matrices[0].new_empty(rows, width)
        target = output.data_ptr()
        for one in matrices:
            self._native.copy_columns(address(one), one.shape[1], rows, one.shape[1], target, width)
            target += one.shape[1] * one.itemsize
        return output

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty_like(residual)
        added = 0 if update is None else address(update)
        self._native.add_rms_norm(
            address(residual), added, address(weight), epsilon, rows, width, output.data_ptr()
        )
        return output

    def add_layer_norm(self, residual: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
        (rows, width), output = residual.shape, torch.empty_like(residual)
        added = 0 if update is None else address(update)
        settings = address(norm.weight), address(norm.bias), norm.epsilon
        self._native.add_layer_norm(address(residual), added, *settings, rows, width, output.data_ptr())
        return output

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        (rows, width), (heads, size) = x.shape, weights.shape
        self._native.norm_heads(address(x), address(weights), epsilon, rows, width, heads, size)
        return x

    def rope_heads(self, x: Tensor, rotations: Tensor, heads: int, head_size: int) -> Tensor:
        (rows, width), turned = x.shape, rotations.shape[1]
        self._native.rope_heads(address(x), address(rotations), turned, rows, width, heads, head_size)
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        (rows, width), output = x.shape, torch.empty_like(x)
        self._native.activate(address(x), _native.Activation[activation], rows, width, output.data_ptr())
        return output

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        if gates.shape != x.shape:
            return super().gate(gates, x, activation)
        (rows, width), output, kind = x.shape, torch.empty_like(x), _native.Activation[activation]
        self._native.gate(address(gates), address(x), kind, rows, width, width, output.data_ptr())
        return output

    def gate_halves(self, gate_up: Tensor, activation: Activation) -> Tensor:
        (rows, both), gates, kind = gate_up.shape, address(gate_up), _native.Activation[activation]
        output = gate_up.new_empty(rows, width := both // 2)
        self._native.gate(gates, gates + width * gate_up.itemsize, kind, rows, width, both, output.data_ptr())
        return output

    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        (count, channels), output = taps.shape, torch.empty_like(x)
        inputs = address(x), address(taps), count, channels
        self._native.convolve(*inputs, address(history), _native_state_batch(batch), output.data_ptr())
        return output

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, states: Tensor, batch: StateBatch
    ) -> Tensor:
        (tokens, width), (_, heads, key_size, value_size) = qkv.shape, states.shape
        key_heads = (width - heads * value_size) // (2 * key_size)
        native = _native.DeltaStates(address(states), key_heads, heads, key_size, value_size)
        output = qkv.new_empty(tokens, heads * value_size)
        inputs = address(qkv), address(rates), address(decays)
        self._native.delta_rule(*inputs, native, _native_state_batch(batch), output.data_ptr())
        return output

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        assert isinstance(kv, _NativeKV)
        tokens, width = qkv.shape
        kv_heads, head_size = kv.shape.kv_heads, kv.shape.head_size
        heads = width // head_size - 2 * kv_heads
        queries = qkv.new_empty(tokens, heads, head_size)
        inputs = address(qkv), address(rotations), rotations.shape[1], heads
        self._native.rope_and_store(*inputs, kv.native, self._native_batch(batch), queries.data_ptr())
        return queries

    def rope_queries(self, x: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        assert isinstance(kv, _NativeKV)
        heads = x.shape[1] // kv.shape.head_size
        queries = x.new_empty(len(x), heads, kv.shape.head_size)
        inputs = address(x), address(rotations), rotations.shape[1], heads
        self._native.rope_queries(*inputs, kv.native, self._native_batch(batch), queries.data_ptr())
        return queries

    def store_latents(
        self, compressed: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch
    ) -> None:
        assert isinstance(kv, _NativeKV)
        self._native.store_latents(
            address(compressed), address(rotations), kv.native, self._native_batch(batch)
        )

    def attention(
        self,
        queries: Tensor,
        kv: PagedKV,
        batch: AttentionBatch,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        *,
        latent_queries: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(kv, _NativeKV)
        tokens, heads, _ = queries.shape
        output = queries.new_empty(tokens, heads * kv.shape.value_size)
        inputs = address(queries), 0 if latent_queries is None else address(latent_queries), heads
        context = kv.native, self._native_batch(batch)
        of_sinks = 0 if sinks is None else address(sinks)
        self._native.attention(*inputs, *context, scale, window or 0, of_sinks, output.data_ptr())
        return output

    def packed_attention(
        self,
        qkv: Tensor,
        batch: PackedBatch,
        heads: int,
        kv_heads: int,
        scale: float,
        *,
        causal: bool = False,
    ) -> Tensor:
        head_size = qkv.shape[1] // (heads + 2 * kv_heads)
        output = qkv.new_empty(len(qkv), heads * head_size)
        inputs = address(qkv), address(batch.starts, torch.int32), len(batch.starts) - 1
        self._native.packed_attention(*inputs, heads, kv_heads, head_size, scale, causal, output.data_ptr())
        return output

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        (rows, size), tokens = logits.shape, torch.empty(len(logits), dtype=torch.int32)
        settings = address(draws, torch.float64)
        self._native.draw(address(logits[0]), rows, logits.stride(0), size, settings, tokens.data_ptr())
        return tokens

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor) -> None:
        arrays = logits.numpy(), counts.numpy()
        for params, drafts in PenaltyParams.with_drafts(settings):
            penalize_row(*arrays, params, drafts)

    def write_cells(self, table: Tensor, changes: Tensor) -> None:
        table.numpy().put(*changes.numpy())

    def _native_batch(self, batch: AttentionBatch) -> _native.Batch:
        # Most layers are given the same batch as the one before.
        if self._last_batch is None or self._last_batch[0] is not batch:
            positions = address(batch.positions, torch.int32)
            rope_positions, last_visible = (
                positions if tensor is None else address(tensor, torch.int32)
                for tensor in (batch.rope_positions, batch.last_visible)
            )
            indices = batch.slots, batch.query_starts, batch.block_tables
            slots, starts, tables = (address(tensor, torch.int32) for tensor in indices)
            tokens, (sequences, width) = len(batch.positions), batch.block_tables.shape
            native = _native.Batch(
                positions, rope_positions, last_visible, slots, starts, tables, tokens, sequences, width
            )
            self._last_batch = batch, native
        return self._last_batch[1]


def _native_state_batch(batch: StateBatch) -> _native.StateBatch:
    indices = batch.query_starts, batch.sources, batch.targets
    starts, sources, targets = (address(tensor, torch.int32) for tensor in indices)
    return _native.StateBatch(starts, sources, targets, len(batch.targets), len(batch.sources))
