"""Counts each sequence's tokens on the device, for its repetition, presence and frequency penalties."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from saltgate.engine.devices.copies import upload
from saltgate.engine.devices.tables import TableRows
from saltgate.engine.kernels.layout import PenaltyParams
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.sampling.rows import LogitRow
from saltgate.engine.scheduler.sequence import MOST_DRAFTS, Sequence


@dataclass(slots=True)
class _Counted:
    """Where the device has each distinct token among a sequence's first `length`, and their counts."""

    length: int = 0
    columns: dict[int, int] = field(default_factory=dict)
    in_reply: dict[int, int] = field(default_factory=dict)


class TokenCounts:
    """For so many `sequences`, up to `width` distinct tokens, and how often the reply has each."""

    def __init__(self, kernels: Kernels, sequences: int, width: int, device: torch.device) -> None:
        self._kernels = kernels
        self._table = torch.empty(sequences, 2, width, dtype=torch.int32, device=device)
        self._width = width
        self._rows = TableRows[_Counted](sequences)

    def penalize(self, logits: Tensor, rows: list[LogitRow]) -> None:
        """Sends the tokens that are new since each sequence's last step, and applies the penalties."""
        penalized = [(index, row) for index, row in enumerate(rows) if row.sequence.plan.has_penalties]
        if not penalized:
            return
        sequences = [row.sequence for _, row in penalized if not row.drafts]
        stored = dict(
            zip(sequences, self._rows.assign(list(map(weakref.ref, sequences)), _Counted), strict=True)
        )
        cells: dict[int, int] = {}
        for sequence, (place, counted) in stored.items():
            self._count(sequence, counted, 2 * place * self._width, cells)
        if cells:
            self._kernels.write_cells(
                self._table, upload([[*cells], [*cells.values()]], torch.int32, logits.device)
            )
        self._launch(logits, [_settings(index, row, *stored[row.sequence]) for index, row in penalized])

    def warm_up(self, logits: Tensor) -> None:
        self._launch(logits, [[*PenaltyParams(0, 0, 0, 1, 0, 0), *[-1] * MOST_DRAFTS]])

    def _launch(self, logits: Tensor, settings: list[list[float]]) -> None:
        self._kernels.penalize(logits, self._table, upload(settings, torch.float64, logits.device))

    def _count(self, sequence: Sequence, counted: _Counted, first: int, cells: dict[int, int]) -> None:
        """Adds the changes to a sequence's row, which begins at the cell `first`, to `cells`."""
        columns, in_reply, counts = counted.columns, counted.in_reply, first + self._width
        reply_start = max(counted.length, sequence.prompt_length)
        has_prompt = sequence.plan.distribution.repetition_penalty != 1
        for token in sequence.tokens[counted.length if has_prompt else reply_start :]:
            if token not in columns:
                column = columns[token] = len(columns)
                cells[first + column], cells[counts + column] = token, 0
        if sequence.plan.counts_its_reply:
            for token in sequence.tokens[reply_start:]:
                cells[counts + columns[token]] = in_reply[token] = in_reply.get(token, 0) + 1
        counted.length = len(sequence.tokens)
        # New tokens among its drafts come last, where later steps overwrite them.
        for column, token in enumerate(_unseen(sequence.draft_ids, counted), len(columns)):
            cells[first + column], cells[counts + column] = token, 0


def _unseen(drafts: list[int], counted: _Counted) -> list[int]:
    return [token for token in dict.fromkeys(drafts) if token not in counted.columns]


def _settings(index: int, row: LogitRow, place: int, counted: _Counted) -> list[float]:
    plan, distinct = row.sequence.plan, len(counted.columns) + len(_unseen(row.drafts, counted))
    presence, frequency = plan.params.presence_penalty or 0, plan.params.frequency_penalty or 0
    params = PenaltyParams(index, place, distinct, plan.distribution.repetition_penalty, presence, frequency)
    return [*params, *row.drafts, *[-1] * (MOST_DRAFTS - len(row.drafts))]
