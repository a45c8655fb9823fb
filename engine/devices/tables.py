"""Tables that stay on the device with a row for each sequence, so that a step sends only what changed."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

_Known = TypeVar("_Known")


class TableRows(Generic[_Known]):
    """Assigns the rows of a table. A new key takes the least recently used, so none needs to be freed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._rows: OrderedDict[Hashable, tuple[int, _Known]] = OrderedDict()

    def assign(self, keys: Sequence[Hashable], fresh: type[_Known]) -> list[tuple[int, _Known]]:
        """Each key's row, and what the host knows of its contents. A new row comes with a `fresh` one."""
        rows = self._rows
        assert len(keys) <= self._count
        for key in keys:
            if key in rows:  # first, or a new key could take its row
                rows.move_to_end(key)
        for key in keys:
            if key not in rows:
                row = len(rows) if len(rows) < self._count else rows.popitem(last=False)[1][0]
                rows[key] = row, fresh()
        return [rows[key] for key in keys]
