"""Every kernel against the torch reference, at a model's own sizes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.models import Shape
from engine.formats.fp8 import FP8, to_fp8
from engine.formats.int4 import to_int4
from engine.formats.int8 import to_int8
from engine.formats.kv import INT4, KVTypes, name_of
from engine.kernels.layout import Draw, KVShape
from engine.kernels.reference import Kernels
from engine.models.config import RopeConfig
from engine.models.rope import rotation_table
from harness.batches import BLOCKS, batch_of

_REFERENCE = Kernels()
_DTYPE = torch.bfloat16
_ROUNDING = 0.01  # bfloat16 has 8 bits
_STEPS = [
    [(0, 0, 700), (1, 0, 1), (2, 0, 15)],
    [(1, 1, 2), (0, 700, 760), (3, 0, 17), (2, 15, 16)],
    [(2, 16, 17), (0, 760, 761), (3, 17, 18)],
]
_DRAWS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 40, 1, 0),
    (0.8, 0, 0.9, 0),
    (1.5, 0, 1, 0.05),
    (1, 500, 0.8, 0.01),
]


class Check(NamedTuple):
    name: str
    error: float
    limit: float


def checks(kernels: Kernels, shape: Shape, device: torch.device) -> Iterator[Check]:
    for group in (_rowwise, _products, _attention, _draws):
        yield from group(kernels, shape, device)


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(torch.inf))


def _rowwise(kernels: Kernels, shape: Shape, device: torch.device) -> Iterator[Check]:
    residual, update = torch.randn(2, 33, shape.hidden_size, dtype=_DTYPE, device=device)
    gate_up = torch.randn(33, 2 * shape.intermediate_size, dtype=_DTYPE, device=device)
    norms = (one.add_rms_norm(residual.clone(), update, update[0], 1e-5) for one in (kernels, _REFERENCE))
    yield Check("add and norm", _error(*norms), _ROUNDING)
    yield Check("SiLU gate", _error(kernels.silu_gate(gate_up), _REFERENCE.silu_gate(gate_up)), _ROUNDING)


def _products(kernels: Kernels, shape: Shape, device: torch.device) -> Iterator[Check]:
    errors: dict[str, list[float]] = {}
    for outputs, inputs in shape.matrices():
        weight = torch.randn(outputs, inputs, device=device)
        pairs = {"int8": [one.int8_product(to_int8(weight)) for one in (kernels, _REFERENCE)]}
        pairs["int4"] = [one.int4_product(to_int4(weight)) for one in (kernels, _REFERENCE)]
        if kernels.has_fp8:
            pairs["fp8"] = [one.fp8_product(to_fp8(weight)) for one in (kernels, _REFERENCE)]
        for rows in (1, 27, 100, 1000):
            # Numbers that fp8 holds, so that rounding them hides no fault.
            x = to_fp8(torch.randn(rows, inputs, device=device)).values.to(_DTYPE) / 128
            for name, products in pairs.items():
                errors.setdefault(name, []).append(_error(*(product(x) for product in products)))
    return (Check(f"{name} product", max(own), _ROUNDING) for name, own in errors.items())


def _attention(kernels: Kernels, shape: Shape, device: torch.device) -> Iterator[Check]:
    rotations = rotation_table(RopeConfig(), shape.head_size, 1024).to(device)
    cache_shape = KVShape(BLOCKS, shape.num_key_value_heads, 16, shape.head_size)
    for dtype in (_DTYPE, torch.int8, INT4, *[FP8] * kernels.has_fp8):
        caches = [
            one.allocate_kv(cache_shape, KVTypes(dtype, dtype), device) for one in (kernels, _REFERENCE)
        ]
        errors = []
        for spans in _STEPS:
            batch = batch_of(spans, 16, device)
            qkv = torch.randn(len(batch.positions), shape.matrices()[0][0], dtype=_DTYPE, device=device)
            outputs = (
                one.attention(one.rope_and_store(qkv, rotations, cache, batch), cache, batch, 0.1)
                for one, cache in zip((kernels, _REFERENCE), caches, strict=True)
            )
            errors.append(_error(*outputs))
        yield Check(f"RoPE, store and attention, {name_of(dtype)} cache", max(errors), 2 * _ROUNDING)


def _draws(kernels: Kernels, shape: Shape, device: torch.device) -> Iterator[Check]:
    draws = [Draw(*settings, noise) for settings in _DRAWS for noise in torch.rand(50).tolist()]
    logits = torch.randn(len(draws), shape.vocab_size, device=device) * 4
    table = torch.tensor(draws, dtype=torch.float64, device=device)
    differing = kernels.draw(logits, table) != _REFERENCE.draw(logits, table)
    # Rounding may tip a draw that falls on the border between two tokens.
    yield Check("draws, as the share that differ", float(differing.float().mean()), 0.01)
