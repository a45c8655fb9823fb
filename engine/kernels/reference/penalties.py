"""The repetition, presence and frequency penalties of one row."""

import torch
from torch import Tensor

from saltgate.engine.kernels.layout import PenaltyParams


def penalize_row(logits: Tensor, counts: Tensor, params: PenaltyParams, drafts: list[int]) -> None:
    row, distinct = logits[int(params.row)], int(params.distinct)
    tokens = counts[int(params.counts_row), 0, :distinct].long()
    own = row.index_select(0, tokens)
    if params.repetition != 1:
        own = torch.where(own > 0, own / params.repetition, own * params.repetition)
    if params.presence or params.frequency:
        in_reply = counts[int(params.counts_row), 1, :distinct].double()
        for draft in drafts:
            in_reply += tokens == draft
        own -= in_reply.sign().mul_(params.presence).add_(in_reply * params.frequency).float()
    row.index_copy_(0, tokens, own)
