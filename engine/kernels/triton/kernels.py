"""The fused operations as launches of Triton kernels, and CUDA graphs of them."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import triton
from torch import Tensor

from saltgate.engine.formats.fp8 import Fp8Blocks, Fp8Rows
from saltgate.engine.formats.hadamard import hadamard
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows
from saltgate.engine.formats.kv import key_rotation_width
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.formats.sizes import WIDEST_FP8_GROUP
from saltgate.engine.kernels.activations import ExpertActivation
from saltgate.engine.kernels.layout import (
    Activation,
    AttentionBatch,
    LayerNorm,
    PackedBatch,
    PagedKV,
    Routing,
    RoutingRule,
    StateBatch,
)
from saltgate.engine.kernels.reference.kernels import Kernels, Mixture, Product, Recorder, Replay
from saltgate.engine.kernels.triton import delta_rule, rowwise, tiles
from saltgate.engine.kernels.triton.attention import merge_parts, packed_attention, paged_attention
from saltgate.engine.kernels.triton.cache import WIDEST_HADAMARD, rope_and_store, store_latents
from saltgate.engine.kernels.triton.convolution import convolve
from saltgate.engine.kernels.triton.draw import draw, probabilities
from saltgate.engine.kernels.triton.matrices import (
    BlockFp8Matrix,
    ByteMatrix,
    FourBitMatrix,
    Matrix,
    WideMatrix,
)
from saltgate.engine.kernels.triton.mixture import GroupedMixture, Stack, add_gated, count_experts, route
from saltgate.engine.kernels.triton.penalties import penalize

_ROW_SPAN = 1024
_MERGE_SPAN = 8192
_DRAW_SPAN = 8192
_PENALTY_PROGRAMS = 4  # for each row
_STATE_SPAN = 16  # narrow enough for one warp, whose sums need no barrier
_CHUNKED_STATE_SPAN = 32
_INTERPRETED_PROCESSORS = 8


class TritonKernels(Kernels):
    """Kernels for a GPU. On a CPU they run only in Triton's interpreter.

    Activations are of one dtype. They are contiguous for products, norms of whole rows and attention, and
    elsewhere may be some columns of a wider matrix. A lone unquantized matrix is left to cuBLAS.
    """

    description = "Triton kernels"
    most_recorded_rows = 1024

    def __init__(self, device: torch.device) -> None:
        self._processors, self._is_on_gpu = _INTERPRETED_PROCESSORS, device.type == "cuda"
        self._waits, self.pads_steps = 0, self._is_on_gpu
        if self._is_on_gpu:
            gpu = torch.cuda.get_device_properties(device)
            self._processors, self.has_fp8 = gpu.multi_processor_count, (gpu.major, gpu.minor) >= (8, 9)

    def free_rows(self, weight_format: str) -> float:
        return 32 if weight_format in ("int4", "mxfp4") else 64

    def recorder(self) -> Recorder:
        return Graphs(lambda: self._waits).record if self._is_on_gpu else super().recorder()

    def int8_product(self, weight: Int8Rows) -> Product:
        return self._placed(ByteMatrix(weight, self._processors))

    def fp8_product(self, weight: Fp8Rows) -> Product:
        if self.has_fp8:
            return self._placed(ByteMatrix(weight, self._processors))
        values, scales = weight  # the product of blocks needs no fp8 type
        groups = triton.cdiv(values.shape[1], WIDEST_FP8_GROUP)
        return self.block_fp8_product(Fp8Blocks(values, scales[:, None].expand(-1, groups), WIDEST_FP8_GROUP))

    def block_fp8_product(self, weight: Fp8Blocks) -> Product:
        return self._placed(BlockFp8Matrix(weight, self._processors))

    def int4_product(self, weight: Int4Groups) -> Product:
        return self._placed(FourBitMatrix(weight, self._processors))

    def mxfp4_product(self, weight: Mxfp4Groups) -> Product:
        return self._placed(FourBitMatrix(weight, self._processors))

    def wide_product(self, weight: Tensor) -> Product:
        return self._placed(WideMatrix(weight, self._processors))

    def _placed(self, matrix: Matrix) -> Matrix:
        values, *scales = matrix.tensors
        matrix.tensors = [self._held(values), *scales]
        return matrix

    def mixture(
        self, gate_ups: Sequence[Product], downs: Sequence[Product], activation: ExpertActivation = "silu"
    ) -> Mixture:
        settings = self._processors, self._weight_memory
        if (first := Stack.of(gate_ups, *settings)) and (second := Stack.of(downs, *settings)):
            return GroupedMixture(first, activation, second, len(downs))
        one_by_one = super().mixture(gate_ups, downs, activation)

        def mix(x: Tensor, routing: Routing) -> Tensor:
            self._waits += 1
            return one_by_one(x, routing)

        return mix

    def route(self, logits: Tensor, rule: RoutingRule) -> Routing:
        return route(logits, rule)

    def count_experts(self, routing: Routing, counters: Tensor) -> None:
        count_experts(routing, counters)

    def add_gated(self, total: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
        return add_gated(total, x, logits)

    def add_and_scale(self, residual: Tensor, update: Tensor, factor: float) -> Tensor:
        rows, width = residual.shape
        rowwise.add_and_scale[(rows, triton.cdiv(width, _ROW_SPAN))](
            residual, update, factor, width, _ROW_SPAN
        )
        return residual

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor) -> Tensor:
        width = x.shape[1:].numel()
        rowwise.scale_rows[(len(x), triton.cdiv(width, _ROW_SPAN))](x, factors, indices, width, _ROW_SPAN)
        return x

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

    def add_layer_norm(self, residual: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
        (rows, width), output = residual.shape, torch.empty_like(residual)
        rowwise.add_layer_norm[(rows,)](
            residual, update, norm.weight, norm.bias, output, norm.epsilon, width, _padded(width)
        )
        return output

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        heads, size = weights.shape
        at_once = max(_ROW_SPAN // _padded(size), 1)
        rowwise.norm_heads[(len(x), triton.cdiv(heads, at_once))](
            x, weights, epsilon, x.stride(0), heads, at_once, size, _padded(size)
        )
        return x

    def rope_heads(self, x: Tensor, rotations: Tensor, heads: int, head_size: int) -> Tensor:
        pairs = rotations.shape[1] // 2
        at_once = max(_ROW_SPAN // _padded(pairs), 1)
        rowwise.rope_heads[(len(x), triton.cdiv(heads, at_once))](
            x, rotations.contiguous(), x.stride(0), heads, at_once, head_size, pairs, _padded(pairs)
        )
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        rows, width = x.shape
        output = x.new_empty(rows, width)
        rowwise.activate[(rows, triton.cdiv(width, _ROW_SPAN))](
            output, x, x.stride(0), width, _ROW_SPAN, activation
        )
        return output

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        rows, width = x.shape
        output = x.new_empty(rows, width)
        rowwise.gate[(rows, triton.cdiv(width, _ROW_SPAN))](
            output, gates, x, gates.stride(0), x.stride(0), width, _ROW_SPAN, activation
        )
        return output

    def gate_halves(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gates, x = gate_up.chunk(2, dim=-1)
        return self.gate(gates, x, activation)

    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        (tokens, channels), sequences = x.shape, len(batch.sources)
        output = x.new_empty(tokens, channels)
        at_once, span = (1, 512) if tokens == sequences else (32, 64)
        convolve[(triton.cdiv(channels, span), sequences)](
            output,
            x,
            taps,
            history,
            batch.query_starts,
            batch.sources,
            batch.targets,
            STRIDE=x.stride(0),
            SLOT_STRIDE=history.stride(0),
            CHANNELS=channels,
            KEPT=len(taps) - 1,
            PADDED_KEPT=triton.next_power_of_2(len(taps)),
            TOKENS=at_once,
            SPAN=span,
        )
        return output

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, states: Tensor, batch: StateBatch
    ) -> Tensor:
        (_, heads, key_size, value_size), tokens, sequences = states.shape, len(qkv), len(batch.sources)
        output = qkv.new_empty(tokens, heads * value_size)
        operands = output, qkv, rates, decays, states, batch.query_starts, batch.sources, batch.targets
        of_keys = {
            "QKV_STRIDE": qkv.stride(0),
            "RATES_STRIDE": rates.stride(0),
            "KEY_HEADS": (qkv.shape[1] - heads * value_size) // (2 * key_size),
            "HEADS": heads,
            "KEY_SIZE": key_size,
            "PADDED_KEY_SIZE": _padded(key_size),
        }
        sizes = of_keys | {"SLOT_STRIDE": states.stride(0), "VALUE_SIZE": value_size}
        delta_rule.token_by_token[(triton.cdiv(value_size, _STATE_SPAN), heads, sequences)](
            *operands, **sizes, SPAN=_STATE_SPAN, num_warps=1
        )
        if most_chunked := min(sequences, tokens // (delta_rule.MOST_SINGLE_TOKENS.value + 1)):
            chunk, spans = delta_rule.CHUNK.value, triton.cdiv(value_size, _CHUNKED_STATE_SPAN)
            mixes = qkv.new_empty(tokens, heads, 2, chunk)
            delta_rule.solve_chunks[(tokens // chunk + most_chunked, heads)](
                mixes, qkv, rates, decays, batch.query_starts, sequences, **of_keys
            )
            at_once = min(most_chunked, triton.cdiv(2 * self._processors, spans * heads))
            delta_rule.chunk_by_chunk[(spans, heads, at_once)](
                *operands, mixes, sequences, **sizes, SPAN=_CHUNKED_STATE_SPAN
            )
        return output

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        return self._rope(qkv, rotations, kv, batch, stores=True)

    def rope_queries(self, x: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        return self._rope(x, rotations, kv, batch, stores=False)

    def _rope(
        self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch, *, stores: bool
    ) -> Tensor:
        _, kv_heads, block_size, head_size, _ = kv.shape
        heads = qkv.shape[1] // head_size - 2 * kv_heads * stores
        queries = qkv.new_empty(len(qkv), heads, head_size)
        at_once = max(2 * _ROW_SPAN // _padded(head_size // 2), tiles.SMALLEST_DOT)
        rope_and_store[(triton.cdiv(len(qkv) * heads, at_once), 3 if stores else 1)](
            qkv,
            rotations,
            None if kv.keys.scales is None else _key_rotation(head_size, qkv.device),
            batch.positions if batch.rope_positions is None else batch.rope_positions,
            batch.slots,
            queries,
            *kv.keys,
            *kv.values,
            len(qkv),
            STRIDE=qkv.stride(0),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEADS_AT_ONCE=at_once,
            HALF=head_size // 2,
            PADDED_HALF=_padded(head_size // 2),
            PAIRS=rotations.shape[1] // 2,
            BLOCK_SIZE=block_size,
            num_warps=4 if head_size <= 128 else 8,
        )
        return queries

    def store_latents(
        self, compressed: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch
    ) -> None:
        size, latent_size, at_once = kv.shape.head_size, kv.shape.latent_size, tiles.SMALLEST_DOT
        store_latents[(triton.cdiv(len(compressed), at_once),)](
            compressed,
            rotations,
            None if kv.keys.scales is None else _key_rotation(size, compressed.device),
            _key_rotation(latent_size, compressed.device),
            batch.positions if batch.rope_positions is None else batch.rope_positions,
            batch.slots,
            *kv.keys,
            *kv.values,
            len(compressed),
            STRIDE=compressed.stride(0),
            TOKENS=at_once,
            HALF=size // 2,
            PADDED_HALF=_padded(size // 2),
            LATENT_HALF=latent_size // 2,
            PADDED_LATENT_HALF=_padded(latent_size // 2),
            num_warps=8,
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
        tokens, heads, head_size = queries.shape
        kv_heads, block_size, value_size = kv.shape.kv_heads, kv.shape.block_size, kv.shape.value_size
        sequences, group = len(batch.context_lengths), heads // kv_heads
        tiling = tiles.for_attention(_padded(max(head_size, value_size)) * queries.element_size())
        split = tiles.for_context(tiling, kv_heads, self._processors)
        partials = queries.new_empty(sequences * split.split_rows + tokens * group, kv_heads, value_size)
        log_totals = partials.new_empty(partials.shape[:2], dtype=torch.float32)
        output, merges = queries.new_empty(tokens, heads, value_size), batch.query_starts.new_empty(tokens, 2)
        sizes = {
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "VALUE_SIZE": value_size,
            "PADDED_VALUE_SIZE": _padded(value_size),
        }
        # A program for each tile, and for the parts of one more sequence. If there are more, they take turns.
        paged_attention[(kv_heads, tokens * group // tiling.rows + sequences + split.most_parts - 1)](
            queries,
            latent_queries,
            *kv.keys,
            *kv.values,
            output,
            partials,
            log_totals,
            merges,
            batch.query_starts,
            batch.context_lengths,
            batch.block_tables,
            batch.last_visible,
            sinks,
            sequences,
            batch.block_tables.stride(0),
            scale,
            *split,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=_padded(head_size),
            BLOCK_SIZE=block_size,
            ROWS=tiling.rows,
            KEYS_AT_ONCE=tiling.keys,
            WINDOW=window,
            **sizes,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        parts = _padded(split.most_parts)
        at_once = max(_MERGE_SPAN // (parts * _padded(value_size)), 1)
        merge_parts[(triton.cdiv(heads, at_once), min(tokens, self._processors))](
            output,
            partials,
            log_totals,
            merges,
            batch.query_starts,
            sequences,
            parts,
            at_once,
            **sizes,
            num_warps=tiling.warps,
        )
        return output.flatten(1)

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
        (tokens, width), sequences, group = qkv.shape, len(batch.starts) - 1, heads // kv_heads
        head_size = width // (heads + 2 * kv_heads)
        output = qkv.new_empty(tokens, heads * head_size)
        rows, keys, warps, stages = tiles.for_attention(_padded(head_size) * qkv.element_size())
        packed_attention[(tokens * group // rows + sequences, kv_heads)](
            output,
            qkv,
            batch.starts,
            sequences,
            scale,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=_padded(head_size),
            ROWS=rows,
            KEYS_AT_ONCE=keys,
            IS_CAUSAL=causal,
            num_warps=warps,
            num_stages=stages,
        )
        return output

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        rows, size = logits.shape
        tokens = logits.new_empty(rows, dtype=torch.int32)
        span = min(_DRAW_SPAN, triton.next_power_of_2(size))
        draw[(rows,)](logits, draws, tokens, STRIDE=logits.stride(0), SIZE=size, SPAN=span, num_warps=32)
        return tokens

    def probabilities(self, logits: Tensor, draws: Tensor) -> Tensor:
        (rows, size), output = logits.shape, logits.new_empty(logits.shape)
        span = min(_DRAW_SPAN, triton.next_power_of_2(size))
        probabilities[(rows,)](logits, draws, output, logits.stride(0), size, span, num_warps=32)
        return output

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor) -> None:
        rows, columns = settings.shape
        penalize[(rows, _PENALTY_PROGRAMS)](
            logits, counts, settings, logits.stride(0), counts.shape[2], columns, _ROW_SPAN
        )


def _padded(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), tiles.SMALLEST_DOT)


@cache
def _key_rotation(head_size: int, device: torch.device) -> Tensor:
    """The Hadamard matrix for quantized keys, sized for a run of half a padded head."""
    width, run = key_rotation_width(head_size), min(_padded(head_size // 2), WIDEST_HADAMARD.value)
    return torch.kron(torch.eye(run // width, device=device), hadamard(width, device))


class Graphs:
    """Records steps as CUDA graphs, which share their memory.

    `waits` counts the times that the host has read from the device. A step that does so cannot be recorded.
    """

    def __init__(self, waits: Callable[[], int]) -> None:
        self._waits = waits
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        waits = self._waits()
        first = step()  # it compiles what is missing, which a recording must not
        if self._waits() > waits:
            return first, None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # Other threads go on moving cache blocks meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        return result.copy_(first), graph.replay
