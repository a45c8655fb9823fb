"""Sequences' block tables, which stay on each rank's device. A step sends only the blocks that are new."""

from dataclasses import dataclass, field

import torch
from msgspec import Struct
from torch import Tensor

from saltgate.engine.devices.copies import upload_indices
from saltgate.engine.devices.tables import TableRows


class TableChanges(Struct):
    """New `blocks` for `places` in the stored tables. Then, for each kind, the rows of a step's sequences."""

    places: list[int]
    blocks: list[int]
    rows: list[list[int]]


@dataclass(slots=True)
class _Sent:
    blocks: list[int] = field(default_factory=list)  # held, so that no other list can get its id
    count: int = 0


class TableTracker:
    """Rank 0's record of the stored tables. It knows each by its list of blocks, which may only grow."""

    def __init__(self, kinds: int, sequences: int, width: int) -> None:
        self._width = width
        self._kinds = [TableRows[_Sent](sequences) for _ in range(kinds)]
        self._last_rows: list[list[int]] = []

    def changes(self, tables: list[list[list[int]]], counts: list[int]) -> TableChanges | None:
        """What a step must send, if anything, to read `counts` blocks of its `tables` of each kind."""
        changes = TableChanges([], [], [])
        for kind, (stored, own) in enumerate(zip(self._kinds, tables, strict=True)):
            assigned = stored.assign(list(map(id, own)), _Sent)
            changes.rows.append([row * len(tables) + kind for row, _ in assigned])
            for row, (_, sent), blocks, count in zip(changes.rows[-1], assigned, own, counts, strict=True):
                if count > sent.count:
                    changes.places += range(row * self._width + sent.count, row * self._width + count)
                    changes.blocks += blocks[sent.count : count]
                    sent.blocks, sent.count = blocks, count
        if not changes.places and changes.rows == self._last_rows:
            return None
        self._last_rows = changes.rows
        return changes


class BlockTables:
    """The stored tables, and for each kind those of the current step, in the order of its sequences."""

    def __init__(self, kinds: int, sequences: int, width: int, device: torch.device) -> None:
        self._stored = torch.zeros(sequences * kinds, width, dtype=torch.int32, device=device)
        self.of_step: list[Tensor] = [torch.zeros_like(self._stored[:sequences]) for _ in range(kinds)]

    def apply(self, changes: TableChanges) -> None:
        lists = changes.places, changes.blocks, *changes.rows
        places, blocks, *rows = upload_indices(lists, self._stored.device)
        if changes.places:
            self._stored.view(-1).index_put_((places,), blocks)
        for table, own in zip(self.of_step, rows, strict=True):
            torch.index_select(self._stored, 0, own, out=table[: len(own)])
