"""What attention should give on kernels that round a side of its products, as integer dot products need."""

from functools import partial

import torch

from saltgate.engine.formats.kv import INT4, dequantized
from tests.support.kernels import REFERENCE

SCALE = 0.2
_SPAN = 256  # keys whose weights share a scale
_WEIGHT_LEVELS = {torch.int8: 255, INT4: 127}
_CLOSE = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


def assert_attends(kernels, queries, cache, batch, window, assert_close=_CLOSE):
    """Returns what `kernels` gave."""
    actual = kernels.attention(queries, cache, batch, SCALE, window)
    exact = REFERENCE.attention(queries, cache, batch, SCALE, window)
    has_integers = {cache.keys.data.dtype, cache.values.data.dtype} & set(_WEIGHT_LEVELS)
    if not has_integers or getattr(kernels, "instruction_set", "portable") == "portable":
        assert_close(actual, exact)
        return actual
    by_head = queries.shape
    errors = (actual - exact).view(by_head).norm(dim=-1) / exact.view(by_head).norm(dim=-1)
    assert errors.max() < 0.08
    # A value on the border between two levels may be rounded to either, which moves its whole head.
    is_close = actual.view(by_head).isclose(_with_rounding(queries, cache, batch, window), 2e-5, 2e-5)
    assert (~is_close.all(-1)).sum() <= 1 + errors.numel() // 30
    return actual


def _rounded(rows, levels):
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / levels
    return (rows / scales).round() * scales


def _with_rounding(queries, cache, batch, window):
    if cache.keys.data.dtype in _WEIGHT_LEVELS:
        queries = _rounded(queries, 127)
    group, outputs = queries.shape[1] // cache.shape.kv_heads, []
    lengths = batch.query_starts.diff().tolist()
    for own, positions, table in zip(
        queries.split(lengths), batch.positions.split(lengths), batch.block_tables, strict=True
    ):
        (keys, _), (values, scales) = (
            _of_sequence(heads, table, group) for heads in (cache.keys, cache.values)
        )
        behind = positions[:, None] - torch.arange(keys.shape[1])
        scores = (own.transpose(0, 1) @ keys.mT * SCALE).where(
            (behind >= 0) & (behind < (window or 1 << 30)), -torch.inf
        )
        weights = scores.softmax(-1)
        if levels := _WEIGHT_LEVELS.get(cache.values.data.dtype):
            spans = (weights * scales[:, None]).split(_SPAN, -1)
            weights = torch.cat([_rounded(span, levels) for span in spans], -1) / scales[:, None]
        outputs.append((weights @ values).transpose(0, 1))
    return torch.cat(outputs)


def _of_sequence(heads, table, group):
    """Floats as [heads, tokens, head size], and their scales. What was never written becomes finite."""
    data = heads.data[table]
    scales = torch.ones(data.shape[:3]) if heads.scales is None else heads.scales[table].nan_to_num(1)
    floats = data.float() if heads.scales is None else dequantized(data, scales)
    return (
        one.nan_to_num().transpose(0, 1).flatten(1, 2).repeat_interleave(group, 0) for one in (floats, scales)
    )
