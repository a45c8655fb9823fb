"""How the Triton kernels divide a step among programs, and what they do with its padding."""

from itertools import starmap

import pytest
import torch

from harness.batches import BLOCKS, batch_of, padded, padded_states, state_batch_of
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import KVTypes
from saltgate.engine.kernels.layout import AttentionBatch, KVShape, PackedBatch, RoutingRule, StateBatch
from tests.support.kernels import REFERENCE, TRITON_DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from saltgate.engine.kernels.triton import TritonKernels, tiles  # noqa: E402
from saltgate.engine.kernels.triton.attention import division, paged_items  # noqa: E402
from saltgate.engine.kernels.triton.work import owner_of  # noqa: E402

PROCESSORS, KV_HEADS, GROUP = 132, 8, 4  # Llama 3 8B on an H100
TILING = tiles.for_attention(128 * 2)
SPLIT = tiles.for_context(TILING, KV_HEADS, PROCESSORS)
SIZES = (GROUP, TILING.rows, TILING.keys, 2**30, *SPLIT)


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return TritonKernels(TRITON_DEVICE)


def random(*shape):
    return torch.randn(shape).to(TRITON_DEVICE)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=TRITON_DEVICE)


def step_of(sequences):
    """The query starts and context lengths, from each sequence's tokens and length."""
    tokens, lengths = zip(*sequences, strict=True)
    return indices([0, *tokens]).cumsum(0).int(), indices(lengths)


@triton.jit
def divide(found, sizes, COUNT: tl.constexpr):
    tile_counts, parts = division(tl.arange(0, COUNT), sizes)
    tl.store(found + 2 * tl.arange(0, COUNT), tile_counts)
    tl.store(found + 2 * tl.arange(0, COUNT) + 1, parts)


@triton.jit
def find_owners(found, items, sequence_count, sizes):
    sequence, place = owner_of(tl.load(items + tl.program_id(0)), sequence_count, paged_items, sizes)
    tl.store(found + 2 * tl.program_id(0), sequence)
    tl.store(found + 2 * tl.program_id(0) + 1, place)


def divided(sequences):
    """Each sequence's tiles and parts."""
    count = triton.next_power_of_2(len(sequences))
    found = indices([[0, 0]] * count)
    divide[(1,)](found, (*step_of(sequences + [(0, 0)] * (count - len(sequences))), *SIZES), count)
    return found[: len(sequences)].tolist()


@pytest.mark.parametrize("tokens", [1, 4, 12, 40, 130, 512])
def test_a_long_context_fills_the_gpu_whatever_else_is_in_the_step(tokens):
    long, streams = (tokens, 32_768), [(1, 900)] * 127
    [(tile_count, parts)] = divided([long])
    assert tile_count * parts * KV_HEADS >= PROCESSORS
    assert divided([long, *streams])[0] == divided([(2000, 2000), (4, 50), long])[2] == [tile_count, parts]


def test_parts_are_not_short_and_fit_their_room():
    sequences = [(tokens, tokens + cached) for tokens in range(1, 300) for cached in (0, 99, 4000, 10**6)]
    for (tokens, length), (_, parts) in zip(sequences, divided(sequences), strict=True):
        assert 1 <= parts <= SPLIT.most_parts
        assert (parts - 1) * TILING.keys < length
        assert tokens * GROUP * parts <= SPLIT.split_rows + tokens * GROUP


def test_each_item_has_one_owner_among_many_sequences():
    sequences = [(1, 30), (0, 0), (70, 9000), *[(1, 20)] * 125, (3, 700), (0, 0)]
    counts = [tile_count * parts for tile_count, parts in divided(sequences)]
    every = [[owner, place] for owner in reversed(range(len(counts))) for place in range(counts[owner])]
    items = [*range(8), *range(len(every) - counts[2] - 3, len(every) + 1)]
    found = indices([[0, 0]] * len(items))
    find_owners[(len(items),)](found, indices(items), len(sequences), (*step_of(sequences), *SIZES))
    assert found[:-1].tolist() == [every[item] for item in items[:-1]]
    assert found[-1, 0] == -1


def random_cache(kernels, kv_heads):
    types = KVTypes(torch.float32, torch.float32)
    cache = kernels.allocate_kv(KVShape(BLOCKS, kv_heads, 16, 16), types, TRITON_DEVICE)
    for tensor in cache:
        tensor.normal_()
    return cache


def test_attention_in_parts_is_right_and_has_the_same_bits_in_any_step(kernels):
    spans = [(0, 300, 301), (1, 290, 294), (2, 650, 684)]  # a stream, drafts and a chunk of two tiles
    cache, queries, batch = random_cache(kernels, 1), random(39, 2, 16), batch_of(spans, 16, TRITON_DEVICE)
    together = kernels.attention(queries, cache, batch, 0.3)
    torch.testing.assert_close(together, REFERENCE.attention(queries, cache, batch, 0.3))
    alone = kernels.attention(queries[1:5], cache, batch_of(spans[1:2], 16, TRITON_DEVICE), 0.3)
    assert torch.equal(alone, together[1:5])


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
@pytest.mark.parametrize("on_triton", [False, True])
def test_padding_changes_no_result_and_no_cache(kernels, on_triton):
    kernels = kernels if on_triton else REFERENCE
    batch, states = batch_of([(0, 40, 41), (1, 0, 2)], 16, TRITON_DEVICE), [(0, [0]), (-1, [-1, 1])]
    x, rotations, taps, decays = random(5, 48), random(64, 16), random(4, 48), -random(2, 1).abs()
    x[3:] = torch.nan

    def step(x, batch, states):
        torch.manual_seed(0)
        cache, history, matrices = random_cache(kernels, 1), random(3, 3, 48), random(3, 1, 16, 16)
        attended = kernels.attention(kernels.rope_and_store(x, rotations, cache, batch), cache, batch, 0.3)
        convolved = kernels.convolve(x, taps, history, states)
        read = kernels.delta_rule(convolved, x[:, :2], decays, matrices, states)
        return attended[:3], read[:3], *cache, history, matrices

    states = state_batch_of(states, TRITON_DEVICE)
    actual = step(x, padded(batch, 2, 4), padded_states(states, 2, 4))
    torch.testing.assert_close(actual, step(x[:3], batch, states), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_prompts_are_read_in_chunks_and_save_their_states_on_the_way(kernels, dtype, error):
    def targets(count, saved):
        return [saved.get(at, -1) for at in range(count)]

    chunks = [(0, targets(131, {0: 1, 40: 2, 63: 3, 64: 4, 130: 0})), (5, [5]), (-1, targets(17, {16: 6}))]
    batch = padded_states(state_batch_of(chunks, TRITON_DEVICE), 3, 1)
    qkv, rates, decays = random(152, 2 * 12 + 2 * 40).to(dtype), random(152, 4).to(dtype), random(2, 2)
    decays[0] = torch.tensor([-0.01, -1])
    qkv[66:128, :24], rates[66:128, :2] = qkv[66, :24], 9  # one key, written again and again
    qkv[5, :24], rates[20, 0], rates[20, 3] = 0, -200, 200
    states = random(7, 2, 12, 40)
    expected = REFERENCE.delta_rule(qkv, rates, decays, expected_states := states.clone(), batch)
    actual = kernels.delta_rule(qkv, rates, decays, states, batch)
    for found, wanted in [
        (actual[:149].float(), expected[:149].float()),
        *zip(states, expected_states, strict=True),
    ]:
        assert (found - wanted).norm() < error * wanted.norm()


def variant_of(kernel, *arguments, **named):
    """What Triton would compile a kernel anew for."""
    general = getattr(kernel, "kwargs", vars(kernel))["do_not_specialize"] or ()

    def specialized(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        is_number = isinstance(value, int) and not name.isupper()
        return (name in general or (value == 1, value % 16 == 0)) if is_number else value

    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    return kernel.__name__, *starmap(specialized, given.items())


def test_steps_of_each_power_of_two_compile_all_that_any_step_needs(kernels, monkeypatch):
    variants = set()

    def launcher(kernel, grid):
        return lambda *arguments, **named: variants.add(variant_of(kernel, *arguments, **named))

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(kernels, "_processors", PROCESSORS)
    cache, rotations, states = random_cache(kernels, 1), random(64, 16), random(1, 1, 16, 16)
    products = [
        kernels.int8_product(to_int8(random(1500, 48))),
        kernels.int4_product(to_int4(random(1500, 48))),
    ]
    mixture = kernels.mixture(
        *([kernels.dense_product(random(*shape))] * 12 for shape in ((64, 48), (48, 32)))
    )

    def step(tokens, sequences):
        x, by_token, by_sequence = random(tokens, 48), indices([0] * tokens), indices([0] * sequences)
        starts, tables = indices([0] * (sequences + 1)), indices([[0] * (tokens % 40 + 1)] * sequences)
        batch, recurrent = (
            AttentionBatch(by_token, by_token, starts, by_sequence, tables),
            StateBatch(starts, by_sequence, by_token),
        )
        kernels.attention(kernels.rope_and_store(x, rotations, cache, batch), cache, batch, 0.3)
        kernels.packed_attention(x, PackedBatch(starts), 1, 1, 0.3)
        kernels.delta_rule(kernels.convolve(x, x[:1], states[0], recurrent), x, x, states, recurrent)
        mixture(x, kernels.route(x[:, :12], RoutingRule(2)))
        for product in products:
            product(x)

    for power in range(11):
        step(2**power, min(2**power, 128))
    warm = set(variants)
    for tokens in [*range(1, 70), *range(70, 1024, 7)]:
        step(tokens, 1 + tokens * 7 % min(tokens, 128))
    assert variants == warm
