import torch
import triton
from torch import Tensor

from engine.kernels.layout import Batch, PagedKV
from engine.kernels.reference import Kernels
from engine.kernels.triton import rowwise
from engine.kernels.triton.attention import paged_attention

_GATE_SPAN = 1024
_SMALLEST_DOT = 16  # tl.dot takes no side shorter than this
_PREFILL_ROWS = 64
_KEY_TILE_BYTES = 16 * 1024  # keys and values, twice over for pipelining, must fit in shared memory


class TritonKernels(Kernels):
    """All tensors are contiguous and of one dtype. Matrix products are left to torch."""

    description = "Triton kernels"

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        output = torch.empty_like(residual)
        rowwise.add_rms_norm[(rows,)](
            residual,
            residual if update is None else update,
            weight,
            output,
            epsilon,
            WIDTH=width,
            PADDED_WIDTH=triton.next_power_of_2(width),
            HAS_UPDATE=update is not None,
        )
        return output

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(rows, width)
        rowwise.silu_gate[(rows, triton.cdiv(width, _GATE_SPAN))](
            gate_up, output, WIDTH=width, SPAN=_GATE_SPAN
        )
        return output

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: Batch) -> Tensor:
        _, kv_heads, block_size, head_size = kv.keys.shape
        heads = qkv.shape[1] // head_size - 2 * kv_heads
        queries = qkv.new_empty(len(qkv), heads, head_size)
        rowwise.rope_and_store[(len(qkv), heads + kv_heads)](
            qkv,
            rotations,
            batch.positions,
            batch.slots,
            queries,
            kv.keys,
            kv.values,
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_SIZE=head_size,
            BLOCK_SIZE=block_size,
            PADDED_HALF=triton.next_power_of_2(head_size // 2),
            num_warps=1,
        )
        return queries

    def attention(self, queries: Tensor, kv: PagedKV, batch: Batch, scale: float) -> Tensor:
        tokens, heads, head_size = queries.shape
        _, kv_heads, block_size, _ = kv.keys.shape
        sequences, table_width = batch.block_tables.shape
        group = heads // kv_heads
        padded_head_size = max(triton.next_power_of_2(head_size), _SMALLEST_DOT)
        keys_that_fit = _KEY_TILE_BYTES // (padded_head_size * queries.element_size())
        rows = _PREFILL_ROWS if tokens * group > sequences * _SMALLEST_DOT else _SMALLEST_DOT
        output = torch.empty_like(queries)
        paged_attention[(tokens * group // rows + sequences, kv_heads)](
            queries,
            kv.keys,
            kv.values,
            output,
            batch.query_starts,
            batch.context_lengths,
            batch.block_tables,
            sequences,
            table_width,
            scale,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=padded_head_size,
            BLOCK_SIZE=block_size,
            ROWS=rows,
            KEYS_AT_ONCE=min(max(keys_that_fit, _SMALLEST_DOT), 64),
            num_stages=2,
        )
        return output.flatten(1)
