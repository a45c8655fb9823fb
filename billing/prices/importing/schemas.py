from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from saltgate.billing.prices.schemas import Price

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]


@dataclass(frozen=True)
class ImportOptions:
    """How to import. `decimal` and `date_order` are needed only where a file leaves them in doubt."""

    dry_run: bool = False
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None


class RowProblem(Struct, frozen=True):
    """An error or a warning. `row` is as a spreadsheet numbers it."""

    row: int
    column: str | None
    message: str

    def __str__(self) -> str:
        return f"Row {self.row}{f', {self.column}' if self.column else ''}: {self.message}"


class ImportedPrice(Struct, frozen=True):
    row: int
    price: Price


class PriceImport(Struct, frozen=True):
    """An import's outcome. Nothing was stored unless it was `applied`: with no `errors`, and no dry run."""

    applied: bool
    prices: list[ImportedPrice]
    unchanged_rows: list[int]
    warnings: list[RowProblem]
    errors: list[RowProblem]
