"""The definition of each fused operation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats import kv as kv_formats
from saltgate.engine.formats.fp8 import Fp8Blocks, Fp8Rows
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows, to_int8
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.kernels.activations import ClampedSwiglu, ExpertActivation
from saltgate.engine.kernels.layout import (
    Activation,
    AttentionBatch,
    DrawParams,
    Heads,
    KVShape,
    LayerNorm,
    PackedBatch,
    PagedKV,
    PenaltyParams,
    Routing,
    RoutingRule,
    StateBatch,
    WeightMemory,
)
from saltgate.engine.kernels.reference.attention import paged_attention
from saltgate.engine.kernels.reference.cache import store, turned, turned_for_cache
from saltgate.engine.kernels.reference.draw import probabilities, token_from
from saltgate.engine.kernels.reference.experts import clamped_swiglu, route
from saltgate.engine.kernels.reference.penalties import penalize_row

Product = Callable[[Tensor], Tensor]
"""Multiplies [tokens, inputs] by a weight matrix that it holds, giving [tokens, outputs]."""

NormedProduct = Callable[[Tensor, Tensor | None], Tensor]
"""`add_rms_norm` of a residual and its update, and a product of that."""

Mixture = Callable[[Tensor, Routing], Tensor]
"""Takes each of [tokens, width] through its experts, and adds up their weighted results."""

Replay = Callable[[], None]
"""Does a recorded step again, on whatever its tensors hold by then."""

Recorder = Callable[[Callable[[], Tensor]], tuple[Tensor, Replay | None]]
"""Runs a step. Returns its result, and a replay that fills that result again if the kernels have one."""

NORM_EPSILON = 1e-6  # of the delta rule's queries and keys, whatever the model's own is

_ACTIVATIONS: dict[Activation, Product] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "sigmoid": torch.sigmoid,
}


def beside(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` on the device of `x`. One that is offloaded from a GPU is copied, which waits for nothing."""
    return weight.to(x.device, non_blocking=True)


@dataclass(frozen=True, slots=True)
class DenseMatrix:
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), beside(x, self.weight)).to(x.dtype)


@dataclass(frozen=True, slots=True)
class Biased:
    product: Product
    bias: Tensor
    add_bias: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_bias(self.product(x), self.bias)


def apart_from_bias(product: Product) -> tuple[Product, Tensor | None]:
    """For a kernel that multiplies and adds by itself: the bare product, and any bias that follows it."""
    return (product.product, product.bias) if isinstance(product, Biased) else (product, None)


class Kernels:
    """Every fused operation in plain torch. This defines them; faster kernels override them."""

    description = "torch reference operations"
    own_products: frozenset[str] = frozenset()  # formats of weights that need none of torch's threads
    has_fp8 = True
    most_recorded_rows = 0
    pads_steps = False  # to a few shapes, which are all recorded at start
    _weight_memory: WeightMemory | None = None

    def free_rows(self, weight_format: str) -> float:
        """About how many rows a product can take before arithmetic costs more than reading the weights."""
        return 3

    def allocate_kv(self, shape: KVShape, types: KVTypes, device: torch.device) -> PagedKV:
        def heads(size: int, dtype: torch.dtype) -> Heads:
            width = kv_formats.stored_width(size, dtype)
            scales = torch.empty(shape[:3], device=device) if kv_formats.is_quantized(dtype) else None
            return Heads(torch.empty(*shape[:3], width, dtype=dtype, device=device), scales)

        return PagedKV(shape, heads(shape.head_size, types.keys), heads(shape.value_size, types.values))

    def loading(self) -> AbstractContextManager[None]:
        """A block for making many products, none of which may be called before it ends."""
        return nullcontext()

    @contextmanager
    def keeping_weights_in(self, memory: WeightMemory) -> Iterator[None]:
        """A block whose new products and mixtures leave it to `memory` where their weights lie."""
        outer, self._weight_memory = self._weight_memory, memory
        try:
            yield
        finally:
            self._weight_memory = outer

    def _held(self, values: Tensor, otherwise: Callable[[Tensor], Tensor] = lambda same: same) -> Tensor:
        """What a product is to keep of its `values`, which are laid out as it reads them."""
        held = self._weight_memory.hold(values) if self._weight_memory else None
        return otherwise(values) if held is None else held

    def recorder(self) -> Recorder:
        """A recorder of steps. Its recordings may share memory, so a result lasts only until any replay."""
        return lambda step: (step(), None)

    def exchange(self, collective: Callable[[Tensor], None], x: Tensor) -> Tensor:
        """Runs a collective on `x` in place, in such a way that a replay does it again."""
        collective(x := x.contiguous())
        return x

    def dense_product(self, weight: Tensor) -> Product:
        return DenseMatrix(self._held(weight))

    def wide_product(self, weight: Tensor) -> Product:
        """A product with float32 results. Other kernels may round the activations to 16 bits."""
        wide = self._held(weight.float())
        return lambda x: functional.linear(x.float(), beside(x, wide))

    def int8_product(self, weight: Int8Rows) -> Product:
        # On a GPU, torch takes outputs only in eights, and only more than 16 rows.
        outputs = len(weight.values)
        padded, weight_scales = (
            self._held(functional.pad(weight.values, (0, 0, 0, -outputs % 8))),
            weight.scales,
        )

        def product(x: Tensor) -> Tensor:
            values, scales = to_int8(x)
            if x.is_cuda:
                values = functional.pad(values, (0, 0, 0, max(0, 17 - len(x))))
            sums = torch._int_mm(values, beside(x, padded).T)[: len(x), :outputs]
            return (sums * scales[:, None] * weight_scales).to(x.dtype)

        return product

    def fp8_product(self, weight: Fp8Rows) -> Product:
        """The product with fp8 weights. Other kernels may round the activations to fp8 as well."""
        return self._dequantizing(weight)

    def int4_product(self, weight: Int4Groups) -> Product:
        """The product with int4 weights of no `order`. Other kernels may round activations to int8."""
        return self._dequantizing(weight)

    def block_fp8_product(self, weight: Fp8Blocks) -> Product:
        return self._dequantizing(weight)

    def mxfp4_product(self, weight: Mxfp4Groups) -> Product:
        """The product with MXFP4 weights. Other kernels may round activations to int8."""
        return self._dequantizing(weight)

    def _dequantizing(self, weight: Fp8Rows | Fp8Blocks | Int4Groups | Mxfp4Groups) -> Product:
        held = weight._replace(values=self._held(weight.values))

        def product(x: Tensor) -> Tensor:
            dense = held._replace(values=beside(x, held.values)).dense(x.shape[1])
            return (x.float() @ dense.T).to(x.dtype)

        return product

    def head_product(self, weights: Tensor) -> Product:
        """Multiplies each head of a row by its own matrix of `weights` [heads, outputs, inputs]."""
        (heads, outputs, inputs), weights = weights.shape, self._held(weights)

        def product(x: Tensor) -> Tensor:
            by_head = x.to(weights.dtype).view(-1, heads, inputs)
            output = by_head.new_empty(len(x), heads, outputs)
            torch.bmm(by_head.transpose(0, 1), beside(x, weights).mT, out=output.transpose(0, 1))
            return output.flatten(1).to(x.dtype)

        return product

    def with_bias(self, product: Product, bias: Tensor) -> Product:
        return Biased(product, bias, self.add_bias)

    def mlp(self, up: Product, activation: Activation, down: Product) -> Product:
        """An MLP without a gate."""
        return lambda x: down(self.activate(up(x), activation))

    def after_norm(self, product: Product, weight: Tensor, epsilon: float) -> NormedProduct:
        return lambda residual, update: product(self.add_rms_norm(residual, update, weight, epsilon))

    def after_gate(self, product: Product, activation: Activation) -> Product:
        return lambda gate_up: product(self.gate_halves(gate_up, activation))

    def mixture(
        self, gate_ups: Sequence[Product], downs: Sequence[Product], activation: ExpertActivation = "silu"
    ) -> Mixture:
        """A mixture of gated experts. The products may be of any kind, and only the chosen are read."""

        def gated_down(down: Product) -> Product:
            if isinstance(activation, ClampedSwiglu):
                return lambda gate_up: down(clamped_swiglu(gate_up, activation))
            return self.after_gate(down, activation)

        gated = [gated_down(down) for down in downs]

        def mix(x: Tensor, routing: Routing) -> Tensor:
            results = x.new_empty(*routing.experts.shape, x.shape[1])
            for expert in sorted(set(routing.experts.flatten().tolist())):
                tokens, ranks = torch.where(routing.experts == expert)
                results[tokens, ranks] = gated[expert](gate_ups[expert](x[tokens]))
            return (results * routing.weights[..., None]).sum(1).to(x.dtype)

        return mix

    def route(self, logits: Tensor, rule: RoutingRule) -> Routing:
        return route(logits, rule)

    def count_experts(self, routing: Routing, counters: Tensor) -> None:
        """Adds 1 to the int64 counter of each expert that any token chose. They are in host memory."""
        counters += routing.experts.flatten().bincount(minlength=len(counters)).cpu() > 0

    def add_gated(self, total: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
        """Adds `x` to `total` in place, times the sigmoid of any float32 `logits` [rows, 1]."""
        return total.add_(x if logits is None else logits.sigmoid() * x)

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        """Adds `bias` to each row of `x`, in place."""
        return x.add_(bias)

    def add_and_scale(self, residual: Tensor, update: Tensor, factor: float) -> Tensor:
        """Adds `update` to `residual`, and multiplies the sum by `factor`, in place."""
        return residual.add_(update).mul_(factor)

    def scale_rows(self, x: Tensor, factors: Tensor, indices: Tensor) -> Tensor:
        """In place, multiplies each row of `x` by the one of the float32 `factors` that its index names."""
        x.view(len(x), -1).mul_(factors[indices, None])
        return x

    def columns(self, x: Tensor, *ranges: range) -> Tensor:
        """A copy of these ranges of a matrix's columns, side by side."""
        return torch.cat([x[:, one.start : one.stop] for one in ranges], dim=1)

    def side_by_side(self, *matrices: Tensor) -> Tensor:
        """A copy of matrices that have the same rows, as one."""
        return torch.cat(matrices, dim=1)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum, normalized. `weight` is float32."""
        if update is not None:
            residual += update
        wide = residual.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return (weight * normed).to(residual.dtype)

    def add_layer_norm(self, residual: Tensor, update: Tensor | None, norm: LayerNorm) -> Tensor:
        """Add `update` to `residual` in place, and return the sum, normalized."""
        if update is not None:
            residual += update
        return functional.layer_norm(residual, norm.weight.shape, *norm)

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        """In place, an RMS norm of each row's leading heads, as many as `weights` [heads, size] has."""
        heads = x[:, : weights.numel()].view(len(x), *weights.shape)
        wide = heads.float()
        heads.copy_(weights * wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon))
        return x

    def rope_heads(self, x: Tensor, rotations: Tensor, heads: int, head_size: int) -> Tensor:
        """In place, RoPE on each row's leading `heads`. `rotations` has a row for each row of `x`."""
        leading = x[:, : heads * head_size].view(len(x), heads, head_size)
        leading.copy_(turned(leading, rotations))
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gate(self, gates: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](gates) * x

    def gate_halves(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """`gate`, where each row has its gates and then its values."""
        gates, x = gate_up.chunk(2, dim=-1)
        return _ACTIVATIONS[activation](gates) * x

    def convolve(self, x: Tensor, taps: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        """The SiLU of each channel's causal convolution, over [tokens, channels].

        `taps` is float32 [taps, channels], and its last row is for the token itself. `history` is float32
        [slots, taps - 1, channels]: the inputs before a token, oldest first.
        """
        output, kept = torch.empty_like(x), len(taps) - 1
        for tokens, before, targets in _sequences(history, batch):
            inputs = torch.cat([before, x[tokens].float()])
            output[tokens] = functional.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
            for done, target in enumerate(targets, 1):
                if target >= 0:
                    history[target] = inputs[done : done + kept]
        return output

    def delta_rule(
        self, qkv: Tensor, rates: Tensor, decays: Tensor, states: Tensor, batch: StateBatch
    ) -> Tensor:
        """Gated DeltaNet's recurrence, as [tokens, value heads * value size].

        `states` is float32 [slots, value heads, key size, value size]. A row of `qkv` has the queries, as
        many keys, and the values; neighbouring value heads share a key head. A row of `rates` has each value
        head's logit of writing, then each one's of forgetting. `decays` is float32 [2, value heads]: the
        negative factor of each head's forgetting, and its bias.
        """
        _, heads, key_size, value_size = states.shape
        values = qkv[:, -heads * value_size :].float().view(len(qkv), heads, 1, value_size)
        both = qkv[:, : -heads * value_size].float().view(len(qkv), 2, -1, 1, key_size)
        both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + NORM_EPSILON)
        queries, keys = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
        writing, forgetting = rates.float().chunk(2, dim=1)
        strengths = writing.sigmoid()[..., None, None]
        retained = (decays[0] * functional.softplus(forgetting + decays[1])).exp()[..., None, None]

        output = torch.empty_like(values)
        for tokens, state, targets in _sequences(states, batch):
            for at, target in enumerate(targets, tokens.start):
                state = state * retained[at]
                state += keys[at].mT * (values[at] - keys[at] @ state) * strengths[at]
                output[at] = queries[at] @ state
                if target >= 0:
                    states[target] = state
        return output.mul_(key_size**-0.5).flatten(1).to(qkv.dtype)

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, (heads + 2 * kv heads) * head size], and `rotations` is float32 [positions, turned
        channels], cosines then sines. A head's later channels stay. The result is [tokens, heads, head size].
        """
        kv_heads, head_size = kv.shape.kv_heads, kv.shape.head_size
        heads = qkv.view(len(qkv), -1, head_size)
        both = turned_for_cache(heads[:, :-kv_heads], rotations, kv, batch)
        store(both[:, -kv_heads:], kv.keys, batch.slots)
        store(heads[:, -kv_heads:], kv.values, batch.slots)
        return both[:, :-kv_heads].to(qkv.dtype).contiguous()

    def rope_queries(self, x: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch) -> Tensor:
        """`rope_and_store` for rows that have only queries, whose keys are stored by another call."""
        return turned_for_cache(x.view(len(x), -1, kv.shape.head_size), rotations, kv, batch).to(x.dtype)

    def store_latents(
        self, compressed: Tensor, rotations: Tensor, kv: PagedKV, batch: AttentionBatch
    ) -> None:
        """Writes a cache of latents. A row of `compressed` is a latent, and then its key before RoPE."""
        latents, keys = torch.split(compressed[:, None], [kv.shape.latent_size, kv.shape.head_size], dim=-1)
        store(turned_for_cache(keys, rotations, kv, batch), kv.keys, batch.slots)
        store(kv_formats.rotated_latents(latents), kv.values, batch.slots)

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
        """Causal attention over each sequence's cached context, as [tokens, heads * value size].

        A token sees the last `window` tokens, itself included, and those after it up to its `last_visible`.
        Blocks that none sees may hold anything. `sinks` is float32 [heads]: the score of one more key, which
        every token sees and whose value is zero.

        A cache of latents needs `latent_queries` [tokens, heads * latent size], whose products with the
        values are added to the scores.
        """
        return paged_attention(queries, kv, batch, scale, window, sinks, latent_queries)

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
        """Attention within each sequence, without a cache, as [tokens, heads * head size].

        `qkv` is [tokens, (heads + 2 * kv heads) * head size].
        """
        by_head = qkv.view(1, len(qkv), heads + 2 * kv_heads, -1).transpose(1, 2)
        output = qkv.new_empty(len(qkv), heads, by_head.shape[-1])
        for start, stop in pairwise(batch.starts.tolist()):
            queries, keys, values = torch.split(by_head[:, :, start:stop], [heads, kv_heads, kv_heads], dim=1)
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=causal, scale=scale, enable_gqa=True
            )
            output[start:stop] = attended[0].transpose(0, 1)
        return output.flatten(1)

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token from each row of float32 `logits`, by its row of `draws`."""
        rows = zip(logits, draws.tolist(), strict=True)
        return torch.stack([token_from(row, DrawParams(*draw)) for row, draw in rows]).int()

    def probabilities(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Each token's chance in `draw`, at a temperature above 0."""
        rows = zip(logits, draws.tolist(), strict=True)
        return torch.stack([probabilities(row, DrawParams(*draw)) for row, draw in rows])

    def penalize(self, logits: Tensor, counts: Tensor, settings: Tensor) -> None:
        """Applies each row of `settings` to its row of float32 `logits`, in place.

        `counts` is int32 [sequences, 2, width]: each one's distinct tokens, and how often its reply has them.
        """
        for params, drafts in PenaltyParams.with_drafts(settings):
            penalize_row(logits, counts, params, drafts)

    def write_cells(self, table: Tensor, changes: Tensor) -> None:
        """`changes` has a row of distinct places, which count through all cells, and one of their values."""
        places, values = changes
        table.view(-1).index_put_((places,), values)


def _sequences(slots: Tensor, batch: StateBatch) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """Yields each sequence's tokens, its state before them, and their targets."""
    bounds, targets = pairwise(batch.query_starts.tolist()), batch.targets.tolist()
    for (start, stop), source in zip(bounds, batch.sources.tolist(), strict=True):
        if start < stop:
            state = slots[source] if source >= 0 else torch.zeros_like(slots[0])
            yield slice(start, stop), state, targets[start:stop]
