"""Every kernel against the torch reference, at a model's own sizes.

What Llama lacks is checked at the sizes of a family that has it.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import get_args

import torch
from torch import Tensor

from benchmarks.gpu.models import Shape
from benchmarks.gpu.results import Check
from harness.batches import BLOCKS, batch_of, padded, padded_states, state_batch_of
from harness.matrices import to_block_fp8, to_mxfp4
from saltgate.engine.formats.fp8 import FP8, to_fp8
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import INT4, KVTypes, name_of
from saltgate.engine.kernels.activations import ClampedSwiglu, ExpertActivation
from saltgate.engine.kernels.layout import (
    Activation,
    DrawParams,
    KVShape,
    LayerNorm,
    PackedBatch,
    RoutingRule,
)
from saltgate.engine.kernels.reference.kernels import Kernels, Product
from saltgate.engine.models.rope import Rope
from saltgate.engine.models.rotations import rotation_table

_REFERENCE = Kernels()
_DTYPE = torch.bfloat16
_ROUNDING = 0.01  # bfloat16 has 8 bits
_PADDING = 3  # tokens and sequences, as a recorded step has them
_STEPS = [
    [(0, 0, 700), (1, 0, 1), (2, 0, 15)],
    [(1, 1, 2), (0, 700, 760), (3, 0, 17), (2, 15, 16)],
    [(2, 16, 17), (0, 760, 761), (3, 17, 18)],
    [(2, 17, 18), (0, 761, 765)],
]
_STATE_STEPS = [  # each sequence's source, and its tokens' targets
    [(-1, [*[-1] * 200, 0, *[-1] * 99, 1]), (-1, [2])],
    [(1, [1]), (0, [-1, 3]), (2, [2, 4, 5])],
    [(4, [4]), (3, [1]), (5, [5])],
]
_MIXTURES = {"Qwen3": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14_336)}  # experts, chosen, hidden, inner
_ENCODERS = {  # heads, KV heads, head size, the sequences' lengths, and whether it is causal
    "MiniLM": (12, 12, 32, [3, 256, 17, 100], False),
    "SigLIP": (16, 16, 72, [4096, 64], False),
    "Qwen3-Embedding": (16, 8, 128, [700, 1, 40], True),
}
_DRAWS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 40, 1, 0),
    (0.8, 0, 0.9, 0),
    (1.5, 0, 1, 0.05),
    (1, 500, 0.8, 0.01),
]


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(torch.inf))


def _rowwise(shape: Shape, kernels: Kernels, device: torch.device) -> Iterator[Check]:
    residual, update = torch.randn(2, 33, shape.hidden_size, dtype=_DTYPE, device=device)
    gate_up = torch.randn(33, 2 * shape.intermediate_size, dtype=_DTYPE, device=device)
    norms = (
        one.add_rms_norm(residual.clone(), update, update[0].float(), 1e-5) for one in (kernels, _REFERENCE)
    )
    yield Check("add and norm", _error(*norms), _ROUNDING)
    for activation in get_args(Activation):
        gated = (one.gate_halves(gate_up, activation) for one in (kernels, _REFERENCE))
        yield Check(f"{activation} gate", _error(*gated), _ROUNDING)
    weights = torch.randn(shape.num_key_value_heads, shape.head_dim, device=device)
    norms = (one.norm_heads(update.clone(), weights, 1e-6) for one in (kernels, _REFERENCE))
    yield Check("norm of heads", _error(*norms), _ROUNDING)
    sums = (one.add_and_scale(residual.clone(), update, 0.3) for one in (kernels, _REFERENCE))
    yield Check("add and scale", _error(*sums), _ROUNDING)
    factors, indices = torch.randn(99, device=device), torch.randint(99, (33,), device=device).int()
    scaled = (one.scale_rows(update.clone(), factors, indices) for one in (kernels, _REFERENCE))
    yield Check("a factor for each row", _error(*scaled), _ROUNDING)


def _products(shape: Shape, kernels: Kernels, device: torch.device) -> Iterator[Check]:
    errors: dict[str, list[float]] = {}
    for outputs, inputs in shape.matrices():
        weight = torch.randn(outputs, inputs, device=device)
        pairs = {"int8": [one.int8_product(to_int8(weight)) for one in (kernels, _REFERENCE)]}
        pairs["int4"] = [one.int4_product(to_int4(weight)) for one in (kernels, _REFERENCE)]
        pairs["fp8"] = [one.fp8_product(to_fp8(weight)) for one in (kernels, _REFERENCE)]
        pairs["block FP8"] = [one.block_fp8_product(to_block_fp8(weight)) for one in (kernels, _REFERENCE)]
        pairs["MXFP4"] = [one.mxfp4_product(to_mxfp4(weight)) for one in (kernels, _REFERENCE)]
        for rows in (1, 27, 100, 1000):
            # Numbers that fp8 holds, so that rounding them hides no fault.
            x = to_fp8(torch.randn(rows, inputs, device=device)).values.to(_DTYPE) / 128
            for name, products in pairs.items():
                errors.setdefault(name, []).append(_error(*(product(x) for product in products)))
    return (Check(f"{name} product", max(own), _ROUNDING) for name, own in errors.items())


def _attention(shape: Shape, kernels: Kernels, device: torch.device) -> Iterator[Check]:
    sizes = shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim
    for cache, error in _attention_errors(kernels, device, *sizes, turned=shape.head_dim, window=None):
        yield Check(f"RoPE, store and attention, {cache} cache", error, 2 * _ROUNDING)


def _wide_heads(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    for cache, error in _attention_errors(kernels, device, 8, 4, 256, turned=256, window=200):
        yield Check(f"Gemma 3's window, {cache} cache", error, 2 * _ROUNDING)
    for cache, error in _attention_errors(kernels, device, 16, 4, 256, turned=64, window=None):
        yield Check(f"Qwen3.5's partial RoPE, {cache} cache", error, 2 * _ROUNDING)
    for cache, error in _attention_errors(kernels, device, 8, 1, 512, turned=512, window=None):
        yield Check(f"Gemma 4's heads of 512, {cache} cache", error, 2 * _ROUNDING)


def _sinks(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    sinks = 4 * torch.rand(64, device=device)
    for cache, error in _attention_errors(kernels, device, 64, 8, 64, turned=64, window=128, sinks=sinks):
        yield Check(f"gpt-oss's sinks, {cache} cache", error, 2 * _ROUNDING)


def _attention_errors(
    kernels: Kernels,
    device: torch.device,
    heads: int,
    kv_heads: int,
    size: int,
    *,
    turned: int,
    window: int | None,
    sinks: Tensor | None = None,
) -> Iterator[tuple[str, float]]:
    """For each type of cache."""
    rotations = rotation_table(Rope(), turned, 1024).to(device)
    cache_shape = KVShape(BLOCKS, kv_heads, 16, size)
    for dtype in (_DTYPE, torch.int8, INT4, *[FP8] * kernels.has_fp8):
        caches = [
            one.allocate_kv(cache_shape, KVTypes(dtype, dtype), device) for one in (kernels, _REFERENCE)
        ]
        errors = []
        for spans in _STEPS:
            batch = padded(batch_of(spans, 16, device), _PADDING, _PADDING)
            qkv = torch.randn(
                len(batch.positions), (heads + 2 * kv_heads) * size, dtype=_DTYPE, device=device
            )
            outputs = (
                one.attention(
                    one.rope_and_store(qkv, rotations, cache, batch), cache, batch, 0.1, window, sinks
                )
                for one, cache in zip((kernels, _REFERENCE), caches, strict=True)
            )
            errors.append(_error(*(one[:-_PADDING] for one in outputs)))
        alone = qkv[:, : heads * size].contiguous()
        errors.append(
            _error(*(one.rope_queries(alone, rotations, caches[0], batch) for one in (kernels, _REFERENCE)))
        )
        yield name_of(dtype), max(errors)


def _latents(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    rope_size, latent_size, both = 64, 512, (kernels, _REFERENCE)
    rotations, shape = (
        rotation_table(Rope(), rope_size, 1024).to(device),
        KVShape(BLOCKS, 1, 16, rope_size, latent_size),
    )
    for heads, dtype in itertools.product(
        (128, 16), (_DTYPE, torch.int8, INT4, *[FP8] * kernels.has_fp8)
    ):  # alone, and one of 8 ranks
        caches, errors = [one.allocate_kv(shape, KVTypes(dtype, dtype), device) for one in both], []
        for spans in _STEPS:
            batch, outputs = padded(batch_of(spans, 16, device), _PADDING, _PADDING), []
            compressed, x, absorbed = (
                torch.randn(len(batch.positions), width, dtype=_DTYPE, device=device)
                for width in (latent_size + rope_size, heads * rope_size, heads * latent_size)
            )
            for one, cache in zip(both, caches, strict=True):
                one.store_latents(compressed, rotations, cache, batch)
                queries = one.rope_queries(x, rotations, cache, batch)
                outputs.append(
                    one.attention(queries, cache, batch, 0.05, latent_queries=absorbed)[:-_PADDING]
                )
            errors.append(_error(*outputs))
        yield Check(
            f"DeepSeek's latent attention, {heads} heads, {name_of(dtype)} cache", max(errors), 2 * _ROUNDING
        )


def _mixtures(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    formats: dict[str, Callable[[Tensor], Product]] = {
        "bfloat16": lambda weight: kernels.dense_product(weight.to(_DTYPE)),
        "int8": lambda weight: kernels.int8_product(to_int8(weight)),
        "int4": lambda weight: kernels.int4_product(to_int4(weight)),
        "fp8": lambda weight: kernels.fp8_product(to_fp8(weight)),
        "block FP8": lambda weight: kernels.block_fp8_product(to_block_fp8(weight)),
        "MXFP4": lambda weight: kernels.mxfp4_product(to_mxfp4(weight)),
    }
    for family, (count, chosen, hidden, inner) in _MIXTURES.items():
        logits = torch.randn(2000, count, dtype=_DTYPE, device=device)
        actual, expected = (one.route(logits, RoutingRule(chosen)) for one in (kernels, _REFERENCE))
        yield Check(f"{family}'s routing", max(map(_error, actual, expected)), 1e-5)
        for name, product_of in formats.items():
            gate_ups, downs = [
                [product_of(torch.randn(outputs, inputs, device=device) / inputs**0.5) for _ in range(count)]
                for outputs, inputs in ((2 * inner, hidden), (hidden, inner))
            ]
            # Over the same products, which have checks of their own and round their inputs alike.
            mixtures, errors = (
                (kernels.mixture(gate_ups, downs), Kernels.mixture(kernels, gate_ups, downs)),
                [],
            )
            for rows in (1, 5, 50, 200, 2000):
                x = torch.randn(rows, hidden, dtype=_DTYPE, device=device)
                routing = kernels.route(logits[:rows], RoutingRule(chosen))
                errors.append(_error(*(mixture(x, routing) for mixture in mixtures)))
            # Sums in another order tip some inputs of the second product to the next fp8 number.
            yield Check(f"{family}'s experts, {name}", max(errors), (3 if name == "fp8" else 1) * _ROUNDING)
            del gate_ups, downs, mixtures


def _routers(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    """DeepSeek V3's router, and the sum with a shared expert."""
    count, hidden = 256, 7168
    weight = torch.randn(count, hidden, dtype=_DTYPE, device=device) / hidden**0.5
    x, total = torch.randn(2, 500, hidden, dtype=_DTYPE, device=device)
    products = [one.wide_product(weight) for one in (kernels, _REFERENCE)]
    errors = [_error(*(product(x[:rows]) for product in products)) for rows in (1, 50, 500)]
    yield Check("a router's logits", max(errors), 1e-4)
    logits, (corrections, scales) = products[1](x), torch.rand(2, count, device=device)
    rule = RoutingRule(8, "sigmoid", groups=8, chosen_groups=4, corrections=corrections, scales=scales)
    actual, expected = (one.route(logits, rule) for one in (kernels, _REFERENCE))
    # Rounding may swap two experts whose preferences are all but equal.
    differs = ((actual.experts != expected.experts) | ~actual.weights.isclose(expected.weights)).any(1)
    yield Check("routing in groups, as the share that differs", float(differs.float().mean()), 0.005)
    sums = (one.add_gated(total.clone(), x, logits[:, :1].contiguous()) for one in (kernels, _REFERENCE))
    yield Check("a shared expert's gate", _error(*sums), _ROUNDING)


def _biased_experts(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    count, chosen, hidden = 32, 4, 2880  # gpt-oss-20b's, whose experts are as wide inside

    def product(outputs: int) -> Product:
        weight = torch.randn(outputs, hidden, dtype=_DTYPE, device=device) / hidden**0.5
        return kernels.with_bias(kernels.dense_product(weight), torch.randn_like(weight[:, 0]))

    gate_ups, downs = ([product(outputs) for _ in range(count)] for outputs in (2 * hidden, hidden))
    x = torch.randn(200, hidden, dtype=_DTYPE, device=device)
    routing = kernels.route(torch.randn(len(x), count, device=device), RoutingRule(chosen))
    activations: list[ExpertActivation] = [ClampedSwiglu(1.702, 2.0), "gelu"]
    for activation in activations:
        actual = kernels.mixture(gate_ups, downs, activation)(x, routing)
        expected = Kernels.mixture(kernels, gate_ups, downs, activation)(x, routing)
        yield Check(f"experts with biases, {activation}", _error(actual, expected), _ROUNDING)


def _recurrence(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    key_heads, heads, size, slots = 16, 32, 128, 6
    channels = (2 * key_heads + heads) * size
    taps, decays = torch.randn(4, channels, device=device), -torch.rand(2, heads, device=device)
    decays[0] *= decays[0].square()  # so that some heads remember for longer than a chunk
    histories = torch.zeros(2, slots, 3, channels, device=device)
    states = torch.zeros(2, slots, heads, size, size, device=device)
    convolutions, rules = [], []
    for chunks in _STATE_STEPS:
        batch = padded_states(state_batch_of(chunks, device), _PADDING, _PADDING)
        x = torch.randn(len(batch.targets), channels, dtype=_DTYPE, device=device)
        rates = torch.randn(len(x), 2 * heads, dtype=_DTYPE, device=device)
        both = list(zip((kernels, _REFERENCE), histories, states, strict=True))
        convolved = (one.convolve(x, taps, history, batch)[:-_PADDING] for one, history, _ in both)
        convolutions += [_error(*convolved), _error(*histories)]
        read = (one.delta_rule(x, rates, decays, state, batch)[:-_PADDING] for one, _, state in both)
        rules += [_error(*read), _error(*states)]
    yield Check("Qwen3.5's convolution", max(convolutions), _ROUNDING)
    yield Check("Qwen3.5's delta rule", max(rules), _ROUNDING)


def _encoders(kernels: Kernels, device: torch.device) -> Iterator[Check]:
    both = kernels, _REFERENCE
    for family, (heads, kv_heads, size, lengths, causal) in _ENCODERS.items():
        qkv = torch.randn(sum(lengths), (heads + 2 * kv_heads) * size, dtype=_DTYPE, device=device)
        rotations, batch = rotation_table(Rope(), size, len(qkv)).to(device), PackedBatch.of(lengths, device)
        turned = (one.rope_heads(qkv.clone(), rotations, heads + kv_heads, size) for one in both)
        yield Check(f"RoPE without a cache, at {family}'s size", _error(*turned), _ROUNDING)
        attended = (one.packed_attention(qkv, batch, heads, kv_heads, 0.1, causal=causal) for one in both)
        yield Check(f"{family}'s packed attention", _error(*attended), 2 * _ROUNDING)
    residual, update = torch.randn(2, 33, 1152, dtype=_DTYPE, device=device)
    norm = LayerNorm(update[0], update[1], 1e-6)
    norms = (one.add_layer_norm(residual.clone(), update, norm) for one in both)
    yield Check("add and layer norm", _error(*norms), _ROUNDING)
    for activation in get_args(Activation):
        yield Check(activation, _error(*(one.activate(update, activation) for one in both)), _ROUNDING)


def _draws(shape: Shape, kernels: Kernels, device: torch.device) -> Iterator[Check]:
    draws = [DrawParams(*settings, noise) for settings in _DRAWS for noise in torch.rand(50).tolist()]
    logits = torch.randn(len(draws), shape.vocab_size, device=device) * 4
    table = torch.tensor(draws, dtype=torch.float64, device=device)
    differing = kernels.draw(logits, table) != _REFERENCE.draw(logits, table)
    # Rounding may tip a draw that falls on the border between two tokens.
    yield Check("draws, as the share that differ", float(differing.float().mean()), 0.01)


OF_A_SHAPE = {"attention": _attention, "products": _products, "norms and gates": _rowwise, "draws": _draws}
OF_FAMILIES: dict[str, Callable[[Kernels, torch.device], Iterator[Check]]] = {
    "experts": _mixtures,
    "routers": _routers,
    "biased experts": _biased_experts,
    "wide heads": _wide_heads,
    "sinks": _sinks,
    "latent attention": _latents,
    "DeltaNet": _recurrence,
    "encoders": _encoders,
}
