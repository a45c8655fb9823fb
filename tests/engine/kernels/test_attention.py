"""Every implementation of the KV cache and of attention, against the torch reference."""

import pytest
import torch

from engine.formats.kv import NARROW, KVTypes, widened
from engine.kernels.layout import KVShape
from engine.models.config import RopeConfig
from engine.models.rope import rotation_table
from harness.batches import BLOCKS, batch_of
from tests.support.kernels import REFERENCE

STEPS = [
    [(0, 0, 70), (1, 0, 1), (2, 0, 15)],  # prefills
    [(1, 1, 2), (0, 70, 133), (3, 0, 17), (2, 15, 16)],  # decodes around a later chunk and a new prompt
    [(2, 16, 17), (0, 133, 134), (3, 17, 18)],  # decodes alone
    [(0, 134, 135)],  # so few that a GPU splits the context
]


def new_cache(kernels, shape, types, device):
    cache = kernels.allocate_kv(shape, types, device)
    for data, scales in (cache.keys, cache.values):
        (data if scales is None else scales).fill_(torch.nan)  # so that reading an unwritten slot shows
    return cache


def check_steps(subject, heads, shape, types, assert_same_cache):
    rotations = rotation_table(RopeConfig(), shape.head_size, 256).to(subject.device)
    cache, expected_cache = (
        new_cache(one, shape, types, subject.device) for one in (subject.kernels, REFERENCE)
    )
    for spans in STEPS:
        batch = batch_of(spans, shape.block_size, subject.device)
        qkv = subject.random(len(batch.positions), (heads + 2 * shape.kv_heads) * shape.head_size)
        queries = subject.kernels.rope_and_store(qkv, rotations, cache, batch)
        subject.assert_close(queries, REFERENCE.rope_and_store(qkv, rotations, expected_cache, batch))
        assert_same_cache(cache, expected_cache)
        expected = REFERENCE.attention(queries, cache, batch, 0.2)
        subject.assert_close(subject.kernels.attention(queries, cache, batch, 0.2), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(6, 2, 64, 16), (2, 2, 80, 32), (7, 1, 128, 16), (2, 1, 22, 5)],
)
def test_rope_and_attention_over_mixed_batches(subject, heads, kv_heads, head_size, block_size):
    def assert_same_cache(cache, expected):
        subject.assert_close(cache.keys.data, expected.keys.data, subject.dtype)
        torch.testing.assert_close(cache.values.data, expected.values.data, atol=0, rtol=0, equal_nan=True)

    shape = KVShape(BLOCKS, kv_heads, block_size, head_size)
    check_steps(subject, heads, shape, KVTypes(subject.dtype, subject.dtype), assert_same_cache)


@pytest.mark.parametrize(
    ("keys", "values", "head_size", "block_size"),
    [("int8", "int4", 64, 16), ("int4", "fp8", 128, 16), ("fp8", "int8", 80, 32), ("int4", "int4", 24, 5)],
)
def test_narrow_caches(subject, keys, values, head_size, block_size):
    def assert_same_cache(cache, expected):
        for pair in ((cache.keys, expected.keys), (cache.values, expected.values)):
            actual, wanted = (widened(*heads)[heads.scales.isfinite()] for heads in pair)
            # A value on the border between two levels may be rounded to either.
            assert actual.isclose(wanted, atol=1e-5, rtol=1e-4).float().mean() > 0.995
            assert (actual - wanted).abs().max() < wanted.abs().max() / 7

    if subject.activations != subject.dtype or ("fp8" in (keys, values) and not subject.kernels.has_fp8):
        pytest.skip("these kernels would do nothing new")
    shape = KVShape(BLOCKS, 2, block_size, head_size)
    check_steps(subject, 4, shape, KVTypes(NARROW[keys], NARROW[values]), assert_same_cache)
