"""Every implementation of latent attention's operations, against the torch reference."""

import pytest
import torch

from harness.batches import BLOCKS, batch_of
from saltgate.engine.formats.kv import QUANTIZED, KVTypes, dequantized
from saltgate.engine.kernels.layout import KVShape
from tests.engine.kernels.test_attention import CPU, new_cache, rotations_of
from tests.support.attention import SCALE, assert_attends_to_latents, filled_latents
from tests.support.kernels import REFERENCE, WITH_BFLOAT16_DOT

STEPS = [[(0, 0, 17), (1, 0, 1)], [(1, 1, 2), (0, 17, 70)], [(0, 70, 71)]]


def written(heads):
    floats = heads.data.float() if heads.scales is None else dequantized(*heads)
    return floats[floats.isfinite().all(-1)]


@pytest.mark.parametrize(
    ("keys", "latents", "heads", "rope_size", "latent_size", "block_size"),
    [
        (None, None, 3, 16, 80, 16),
        (None, None, 1, 6, 22, 5),
        ("int8", "int8", 2, 64, 512, 16),
        ("fp8", "int4", 1, 8, 64, 32),
        ("int4", "fp8", 1, 24, 40, 5),
    ],
)
def test_storing_and_attending_over_mixed_batches(
    subject, keys, latents, heads, rope_size, latent_size, block_size
):
    if keys and (subject.dtype != torch.float32 or not subject.kernels.has_fp8):
        pytest.skip("these kernels would do nothing new")
    types = KVTypes(*(QUANTIZED.get(name, subject.dtype) for name in (keys, latents)))
    shape, kernels = KVShape(BLOCKS, 1, block_size, rope_size, latent_size), subject.kernels
    rotations = rotations_of(rope_size).to(subject.device)
    cache, expected = (new_cache(one, shape, types, subject.device) for one in (kernels, REFERENCE))
    for spans in STEPS:
        batch = batch_of(spans, block_size, subject.device)
        tokens = len(batch.positions)
        compressed = subject.random(tokens, latent_size + rope_size)
        kernels.store_latents(compressed, rotations, cache, batch)
        REFERENCE.store_latents(compressed, rotations, expected, batch)
        for pair in ((cache.keys, expected.keys), (cache.values, expected.values)):
            actual, wanted = map(written, pair)
            # A value on the border between two levels may be rounded to either.
            assert actual.isclose(wanted, atol=1e-5, rtol=1e-4).float().mean() > 0.99
            assert (actual - wanted).abs().max() < wanted.abs().max() / (7 if keys else 100)
        queries = subject.random(tokens, heads, rope_size)
        absorbed = subject.random(tokens, heads * latent_size) * (rope_size / latent_size) ** 0.5
        assert_attends_to_latents(kernels, queries, absorbed, cache, batch, subject.assert_close)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, QUANTIZED["int4"]], ids=str)
def test_a_long_context_gives_the_same_bits_in_any_chunks_and_threads(native, dtype):
    cache, queries, absorbed = filled_latents(native, KVTypes(dtype, dtype), 530)
    expected = assert_attends_to_latents(native, queries, absorbed, cache, batch_of([(0, 0, 530)], 16, CPU))
    for kernels in (native, type(native)(native.instruction_set, 1)):
        for start, stop in [(0, 1), (255, 256), (254, 259), (330, 520), (529, 530)]:
            batch, own = batch_of([(0, start, stop)], 16, CPU), slice(start, stop)
            attended = kernels.attention(queries[own], cache, batch, SCALE, latent_queries=absorbed[own])
            assert torch.equal(attended, expected[own])


@pytest.mark.parametrize("factor", [1 / 1024, 1024])
def test_an_int8_cache_is_as_exact_however_rope_keys_and_latents_differ_in_size(native, factor):
    def attended(factor):
        torch.manual_seed(0)
        cache, queries, absorbed = filled_latents(native, KVTypes(torch.int8, torch.int8), 40, factor)
        return native.attention(
            queries, cache, batch_of([(0, 0, 40)], 16, CPU), SCALE, latent_queries=absorbed
        )

    assert torch.equal(attended(factor), attended(1))


@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(3, 70, 13), (1, 32, 64)])
def test_each_head_is_multiplied_by_its_own_matrix(subject, heads, outputs, inputs):
    weights = subject.random(heads, outputs, inputs).to(subject.dtype) / inputs**0.5
    x, product = subject.random(100, heads * inputs), subject.kernels.head_product(weights)
    expected = torch.einsum("thi,hoi->tho", x.view(100, heads, -1).float(), weights.float()).flatten(1)
    is_native = subject.dtype == torch.bfloat16 != subject.activations
    is_exact = is_native and subject.kernels.instruction_set not in WITH_BFLOAT16_DOT
    subject.assert_close(product(x).float(), expected, torch.float32 if is_exact else subject.dtype)
    if is_native:
        assert torch.equal(product(x[97:98]), product(x)[97:98])
