"""Every implementation of the KV cache and of attention, against the torch reference."""

import math
from dataclasses import replace

import pytest
import torch

from harness.batches import BLOCKS, batch_of
from saltgate.engine.formats.kv import QUANTIZED, KVTypes, dequantized
from saltgate.engine.kernels.layout import KVShape
from tests.support.attention import SCALE, assert_attends
from tests.support.kernels import REFERENCE, triton_types_in_turn

CPU = torch.device("cpu")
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


def rotations_of(turned, positions=256):
    angles = torch.outer(torch.arange(float(positions)), 1e-4 ** (torch.arange(0, turned, 2) / turned))
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def windowed_batch(spans, block_size, window, device):
    """In place of the blocks that a chunk does not see, it has one that nothing was written to."""
    batch = batch_of(spans, block_size, device)
    for table, (_, start, _) in zip(batch.block_tables, spans if window else [], strict=False):
        table[: max(0, start - window + 1) // block_size] = table[-1]
    return batch


def check_steps(subject, heads, shape, types, assert_same_cache, turned=None, window=None):
    rotations = rotations_of(turned or shape.head_size).to(subject.device)
    cache, expected_cache = (
        new_cache(one, shape, types, subject.device) for one in (subject.kernels, REFERENCE)
    )
    for spans in STEPS:
        batch = windowed_batch(spans, shape.block_size, window, subject.device)
        qkv = subject.random(len(batch.positions), (heads + 2 * shape.kv_heads) * shape.head_size)
        queries = subject.kernels.rope_and_store(qkv, rotations, cache, batch)
        subject.assert_close(queries, REFERENCE.rope_and_store(qkv, rotations, expected_cache, batch))
        assert_same_cache(cache, expected_cache)
        assert_attends(subject.kernels, queries, cache, batch, window, subject.assert_close)


@triton_types_in_turn
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "turned", "window"),
    [
        (6, 2, 64, 16, 64, None),
        (2, 2, 80, 32, 80, None),
        (7, 1, 128, 16, 128, None),
        (2, 1, 22, 5, 22, None),
        (2, 1, 64, 16, 16, 39),
        (1, 1, 22, 5, 6, 3),
    ],
)
def test_rope_and_attention_over_mixed_batches(
    subject, heads, kv_heads, head_size, block_size, turned, window
):
    def assert_same_cache(cache, expected):
        subject.assert_close(cache.keys.data, expected.keys.data, subject.dtype)
        torch.testing.assert_close(cache.values.data, expected.values.data, atol=0, rtol=0, equal_nan=True)

    shape = KVShape(BLOCKS, kv_heads, block_size, head_size)
    check_steps(
        subject, heads, shape, KVTypes(subject.dtype, subject.dtype), assert_same_cache, turned, window
    )


@triton_types_in_turn
@pytest.mark.parametrize(
    ("keys", "values", "head_size", "block_size", "turned", "window"),
    [
        ("int8", "int4", 64, 16, 16, 39),
        ("int4", "fp8", 128, 16, 128, None),
        ("fp8", "int8", 80, 32, 80, None),
        ("int4", "int4", 24, 5, 24, None),
    ],
)
def test_narrow_caches(subject, keys, values, head_size, block_size, turned, window):
    def assert_same_cache(cache, expected):
        for pair in ((cache.keys, expected.keys), (cache.values, expected.values)):
            actual, wanted = (dequantized(*heads)[heads.scales.isfinite()] for heads in pair)
            # A value on the border between two levels may be rounded to either.
            assert actual.isclose(wanted, atol=1e-5, rtol=1e-4).float().mean() > 0.995
            assert (actual - wanted).abs().max() < wanted.abs().max() / 7

    if subject.activations != subject.dtype or ("fp8" in (keys, values) and not subject.kernels.has_fp8):
        pytest.skip("these kernels would do nothing new")
    shape = KVShape(BLOCKS, 2, block_size, head_size)
    check_steps(
        subject, 4, shape, KVTypes(QUANTIZED[keys], QUANTIZED[values]), assert_same_cache, turned, window
    )


@pytest.mark.parametrize(("block_size", "window"), [(16, None), (5, 3)])
def test_the_tokens_of_an_image_see_each_other_and_have_their_own_rotations(subject, block_size, window):
    shape, types = KVShape(BLOCKS, 1, block_size, 32), KVTypes(subject.dtype, subject.dtype)
    cache, rotations = new_cache(subject.kernels, shape, types, subject.device), rotations_of(32)
    for spans in ([(0, 0, 7)], [(1, 0, 3), (0, 7, 90)]):
        text = batch_of(spans, block_size, subject.device)
        in_image = (text.positions >= 9) & (text.positions <= 85)
        batch = replace(
            text, rope_positions=text.positions.flip(0), last_visible=text.positions.where(~in_image, 85)
        )
        qkv, table = subject.random(len(text.positions), 4 * 32), rotations.to(subject.device)
        expected = REFERENCE.rope_heads(qkv.clone(), table[batch.rope_positions], 2, 32)[:, :64]
        queries = subject.kernels.rope_and_store(qkv, table, cache, batch)
        subject.assert_close(queries.flatten(1), expected)
        attended = assert_attends(subject.kernels, queries, cache, batch, window, subject.assert_close)
    assert not attended[5].allclose(REFERENCE.attention(queries, cache, text, 0.2, window)[5], atol=0.05)


def test_sinks_take_their_share_once_however_the_context_is_divided(subject):
    shape, types = KVShape(BLOCKS, 2, 16, 32), KVTypes(subject.dtype, subject.dtype)
    cache, sinks = new_cache(subject.kernels, shape, types, subject.device), torch.tensor([-3.0, 0, 4, 7])
    qkv, rotations = subject.random(600, 8 * 32), rotations_of(32, 600).to(subject.device)
    queries = REFERENCE.rope_and_store(qkv, rotations, cache, batch_of([(0, 0, 600)], 16, subject.device))
    for start, stop, window in [(0, 9, None), (599, 600, None), (590, 600, 24)]:
        inputs = queries[start:stop], cache, batch_of([(0, start, stop)], 16, subject.device), SCALE, window
        expected = REFERENCE.attention(*inputs, sinks.to(subject.device))
        actual = subject.kernels.attention(*inputs, sinks.to(subject.device))
        subject.assert_close(actual, expected, subject.dtype)
        assert expected[:, -32:].norm() < REFERENCE.attention(*inputs)[:, -32:].norm() * 0.7


@pytest.mark.parametrize("keys", [None, torch.int8])
def test_queries_alone_are_turned_as_those_beside_keys_and_nothing_is_stored(subject, keys):
    shape, types = KVShape(BLOCKS, 2, 16, 32), KVTypes(keys or subject.dtype, subject.dtype)
    cache = new_cache(subject.kernels, shape, types, subject.device)
    batch, rotations = batch_of(STEPS[2], 16, subject.device), rotations_of(32).to(subject.device)
    qkv = subject.random(len(batch.positions), 10 * 32)
    alone = [
        one.rope_queries(qkv[:, : 6 * 32].clone(), rotations, cache, batch)
        for one in (subject.kernels, REFERENCE)
    ]
    assert cache.values.data.isnan().all()
    for queries in alone:
        subject.assert_close(queries, REFERENCE.rope_and_store(qkv, rotations, cache, batch))


def filled_cache(native, block_size, tokens, dtype=torch.float16, head_size=32):
    """With the queries of its one sequence, which have two heads."""
    cache = new_cache(native, KVShape(BLOCKS, 1, block_size, head_size), KVTypes(dtype, dtype), CPU)
    batch, qkv = batch_of([(0, 0, tokens)], block_size, CPU), torch.randn(tokens, 4 * head_size)
    return cache, native.rope_and_store(qkv, rotations_of(head_size, tokens), cache, batch)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, *dict.fromkeys(QUANTIZED.values())], ids=str
)
@pytest.mark.parametrize(("block_size", "head_size"), [(16, 64), (32, 96), (15, 22)])
def test_a_long_context_gives_the_same_bits_in_any_chunks_and_threads(native, dtype, block_size, head_size):
    cache, queries = filled_cache(native, block_size, 700, dtype, head_size)
    others = [type(native)(native.instruction_set, threads) for threads in (1, 7)]
    for window in (None, 1, 39, 300):
        whole = windowed_batch([(0, 0, 700)], block_size, window, CPU)
        expected = assert_attends(native, queries, cache, whole, window)
        for start, stop in [(0, 1), (255, 256), (256, 257), (254, 259), (330, 530), (511, 520), (699, 700)]:
            batch = windowed_batch([(0, start, stop)], block_size, window, CPU)
            for kernels in (native, *others):
                attended = kernels.attention(queries[start:stop], cache, batch, SCALE, window)
                assert torch.equal(attended, expected[start:stop])


@pytest.mark.parametrize("lead", [5, 7, 9])
def test_faint_weights_beside_a_strong_one_are_not_rounded_away(native, lead):
    cache = new_cache(native, KVShape(BLOCKS, 1, 16, 32), KVTypes(torch.int8, torch.int8), CPU)
    batch, qkv = batch_of([(0, 0, 256)], 16, CPU), torch.zeros(256, 3, 32)
    qkv[:, 0], qkv[0, 1] = 1, lead / SCALE / 32
    qkv[0, 2, 0] = qkv[1:, 2, 1] = 1
    queries = native.rope_and_store(qkv.flatten(1), rotations_of(32)[[0] * 256], cache, batch)
    strong, faint = native.attention(queries, cache, batch, SCALE)[-1, :2]
    assert faint / strong == pytest.approx(255 * math.exp(-lead), abs=0.005)


@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_integer_attention_passes_on_what_is_not_finite(native, part):
    cache = new_cache(native, KVShape(BLOCKS, 1, 16, 32), KVTypes(torch.int8, torch.int8), CPU)
    batch, qkv = batch_of([(0, 0, 20)], 16, CPU), torch.randn(20, 3, 32)
    qkv[-1, ["query", "key", "value"].index(part), 5] = torch.inf
    queries = native.rope_and_store(qkv.flatten(1), rotations_of(32), cache, batch)
    assert native.attention(queries, cache, batch, SCALE)[-1].isnan().all()


def test_a_replay_follows_the_tables_of_both_full_and_windowed_layers(native):
    cache, queries = filled_cache(native, 16, 90)
    query, full = queries[:1], batch_of([(0, 10, 11)], 16, CPU)
    window_tables = full.block_tables.clone()

    def step():
        near = replace(full, block_tables=window_tables)
        first, second, third = (
            native.attention(query, cache, *rest) for rest in ((near, 0.2, 20), (full, 0.2), (near, 0.1, 20))
        )
        return native.gate(first, native.gate(second, third, "sigmoid"), "sigmoid")

    result, replay = native.recorder()(step)
    full.positions.fill_(89)
    window_tables.copy_(windowed_batch([(0, 89, 90)], 16, 20, CPU).block_tables)
    replay()
    assert torch.equal(result, step())
