"""The reference's penalties. A row's distinct tokens are shared among a few programs, SPAN at a time."""

import triton
import triton.language as tl

from saltgate.engine.kernels.layout import PenaltyParams

_PARAMS = tl.constexpr(len(PenaltyParams._fields))


@triton.jit(do_not_specialize=["stride", "width"])
def penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    settings: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    settings += tl.program_id(0) * COLUMNS
    logits += tl.load(settings).to(tl.int64) * stride
    counts += tl.load(settings + 1).to(tl.int64) * 2 * width
    distinct, repetition = tl.load(settings + 2).to(tl.int32), tl.load(settings + 3).to(tl.float32)
    presence, frequency = tl.load(settings + 4), tl.load(settings + 5)
    for start in range(tl.program_id(1) * SPAN, distinct, tl.num_programs(1) * SPAN):
        columns = start + tl.arange(0, SPAN)
        exists = columns < distinct
        tokens = tl.load(counts + columns, exists, other=0)
        in_reply = tl.load(counts + width + columns, exists, other=0)
        for draft in tl.static_range(_PARAMS, COLUMNS):
            in_reply += (tokens == tl.load(settings + draft).to(tl.int32)).to(tl.int32)
        own = tl.load(logits + tokens, exists, other=0.0)
        own = tl.where(own > 0, own / repetition, own * repetition)
        amounts = (presence + frequency * in_reply.to(tl.float64)).to(tl.float32)
        tl.store(logits + tokens, tl.where(in_reply > 0, own - amounts, own), exists)
