"""Biases tokens and rules them out, for all of a step's rows at once."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload
from saltgate.engine.grammar.matcher import Banned
from saltgate.engine.sampling.rows import LogitRow


def restrict(logits: Tensor, rows: list[LogitRow]) -> None:
    """Adds each row's bias to its logits, and minus infinity to those that it rules out."""
    masks: dict[int, Banned] = {}
    amounts: dict[tuple[int, int], float] = {}
    size = logits.shape[1]
    for index, row in enumerate(rows):
        mask, banned = _ruled_out(row, size)
        if mask is not None:
            masks[index] = mask
        if (bias := row.sequence.plan.params.logit_bias) or banned:
            own = bias | dict.fromkeys(banned, -math.inf)
            amounts.update(((index, token), amount) for token, amount in own.items())
    if amounts:
        stride, device = logits.stride(0), logits.device
        places = upload([index * stride + token for index, token in amounts], torch.int64, device)
        cells = logits.as_strided([(len(rows) - 1) * stride + size], [1])  # with any gaps between the rows
        cells.index_add_(0, places, upload(list(amounts.values()), logits.dtype, device))
    if masks:
        _apply_masks(logits, masks)


def _ruled_out(row: LogitRow, size: int) -> tuple[Banned | None, list[int]]:
    """A mask and more tokens, never all: the grammar outranks the end of reasoning, and both outrank bans."""
    sequence, mask = row.sequence, row.mask
    forced = sequence.reasoning.forced_after(sequence.tokens, row.drafts) if sequence.reasoning else None
    if forced is not None and _allowed_among([forced], mask, size):
        return np.arange(size) != forced, []
    if not (banned := _banned(row)):
        return mask, []
    banned = _allowed_among(banned, mask, size)
    return mask, banned if len(banned) < size - (0 if mask is None else np.count_nonzero(mask)) else []


def _banned(row: LogitRow) -> list[int]:
    sequence, plan = row.sequence, row.sequence.plan
    ends = list(plan.end_token_ids) if row.output_length < plan.params.min_tokens else []
    words = sequence.bad_words
    return ends + words.banned_after(sequence.tokens, sequence.prompt_length, row.drafts) if words else ends


def _allowed_among(tokens: list[int], mask: Banned | None, vocab_size: int) -> list[int]:
    return [one for one in set(tokens) if 0 <= one < vocab_size and (mask is None or not mask[one])]


def _apply_masks(logits: Tensor, masks: dict[int, Banned]) -> None:
    """Sends the masks as bits, and looks up what each byte of them adds to its eight tokens."""
    device = logits.device
    packed = upload(np.stack([np.packbits(mask) for mask in masks.values()]), torch.uint8, device)
    added = _amounts_by_byte(device).index_select(0, packed.view(-1).int()).view(len(masks), -1)
    logits.index_add_(0, upload(list(masks), torch.int64, device), added[:, : logits.shape[1]])


@cache
def _amounts_by_byte(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return upload(np.where(bits, -np.inf, 0), torch.float32, device)
