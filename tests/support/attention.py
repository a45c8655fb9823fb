"""What attention should give on kernels that round one side of each product for its instructions."""

from functools import partial

import torch

from harness.batches import BLOCKS, batch_of
from saltgate.engine.formats.fp8 import FP8
from saltgate.engine.formats.kv import INT4, dequantized
from saltgate.engine.kernels.layout import KVShape
from tests.support.kernels import REFERENCE, WITH_BFLOAT16_DOT

SCALE = 0.2
_SPAN = 256  # keys whose weights share a scale
_CLOSE = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


def assert_attends(kernels, queries, cache, batch, window, assert_close=_CLOSE):
    """Returns what `kernels` gave."""
    actual = kernels.attention(queries, cache, batch, SCALE, window)
    exact = REFERENCE.attention(queries, cache, batch, SCALE, window)
    roundings = [
        _rounding(kernels, heads.data.dtype, is_signed)
        for heads, is_signed in ((cache.keys, True), (cache.values, False))
    ]
    if not any(roundings):
        assert_close(actual, exact)
        return actual
    by_head = queries.shape
    errors = (actual - exact).view(by_head).norm(dim=-1) / exact.view(by_head).norm(dim=-1)
    assert errors.max() < 0.08
    # A value on the border between two levels may be rounded to either, which moves its whole head.
    is_close = actual.view(by_head).isclose(
        _with_rounding(queries, cache, batch, window, *roundings), 2e-5, 2e-5
    )
    assert (~is_close.all(-1)).sum() <= 1 + errors.numel() // 30
    return actual


def assert_attends_to_latents(kernels, queries, absorbed, cache, batch, assert_close=_CLOSE):
    """Returns what `kernels` gave."""
    actual, exact = (
        one.attention(queries, cache, batch, SCALE, latent_queries=absorbed) for one in (kernels, REFERENCE)
    )
    if any(_rounding(kernels, heads.data.dtype, is_signed=True) for heads in (cache.keys, cache.values)):
        by_head = -1, cache.shape.latent_size
        errors = (actual - exact).view(by_head).norm(dim=-1) / exact.view(by_head).norm(dim=-1)
        assert errors.max() < 0.08
        assert errors.mean() < 0.025
    else:
        assert_close(actual, exact)
    return actual


def filled_latents(kernels, types, tokens, factor=1):
    """A cache on the CPU, with its sequence's two kinds of queries. `factor` scales only its RoPE keys."""
    heads, rope_size, latent_size, device = 3, 16, 96, torch.device("cpu")
    cache = kernels.allocate_kv(KVShape(BLOCKS, 1, 16, rope_size, latent_size), types, device)
    compressed = torch.cat([torch.randn(tokens, latent_size), factor * torch.randn(tokens, rope_size)], 1)
    kernels.store_latents(
        compressed, torch.rand(tokens, rope_size), cache, batch_of([(0, 0, tokens)], 16, device)
    )
    return cache, torch.randn(tokens, heads, rope_size) / factor, torch.randn(tokens, heads * latent_size) / 2


def _rounding(kernels, dtype, is_signed):
    """What is done to the rows that meet keys or values of this type, or `None`."""
    name = getattr(kernels, "instruction_set", "portable")
    if dtype in (torch.int8, INT4) and name != "portable":
        return partial(_rounded, levels=127 if is_signed or dtype == INT4 else 255, is_dithered=not is_signed)
    if dtype in (torch.bfloat16, FP8) and name in WITH_BFLOAT16_DOT:
        return lambda rows: rows.bfloat16().float()
    return None


def _rounded(rows, levels, is_dithered):
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / levels
    dither = (torch.arange(rows.shape[-1]) * 159 % 256 - 127.5) / 256
    return (rows / scales + is_dithered * dither).round() * scales


def _with_rounding(queries, cache, batch, window, round_queries, round_weights):
    if round_queries:
        queries = round_queries(queries)
    group, outputs = queries.shape[1] // cache.shape.kv_heads, []
    lengths = batch.query_starts.diff().tolist()
    last_visible = batch.positions if batch.last_visible is None else batch.last_visible
    by_sequence = (one.split(lengths) for one in (queries, batch.positions, last_visible))
    for own, positions, last, table in zip(*by_sequence, batch.block_tables, strict=True):
        (keys, _), (values, scales) = (
            _of_sequence(heads, table, group) for heads in (cache.keys, cache.values)
        )
        tokens = torch.arange(keys.shape[1])
        is_seen = (tokens <= last[:, None]) & (positions[:, None] - tokens < (window or 1 << 30))
        scores = (own.transpose(0, 1) @ keys.mT * SCALE).where(is_seen, -torch.inf)
        weights = scores.softmax(-1)
        if round_weights:
            spans = zip(weights.split(_SPAN, -1), scales[:, None].split(_SPAN, -1), strict=True)
            weights = torch.cat([_rounded_span(round_weights, *span) for span in spans], -1)
        outputs.append((weights @ values).transpose(0, 1))
    return torch.cat(outputs)


def _rounded_span(round_weights, weights, scales):
    """A span's weights are rounded as parts of its largest, with the values' scales taken in."""
    factors = scales / weights.amax(-1, keepdim=True).clamp(min=1e-20)
    return round_weights(weights * factors) / factors


def _of_sequence(heads, table, group):
    """Floats as [heads, tokens, head size], and their scales. What was never written becomes finite."""
    data = heads.data[table]
    scales = torch.ones(data.shape[:3]) if heads.scales is None else heads.scales[table].nan_to_num(1)
    floats = data.float() if heads.scales is None else dequantized(data, scales)
    return (
        one.nan_to_num().transpose(0, 1).flatten(1, 2).repeat_interleave(group, 0) for one in (floats, scales)
    )
