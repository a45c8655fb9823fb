"""Turns a row into the price that it asks for."""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from saltgate.billing.accounts.repository import get_tenant, tenant_id_of
from saltgate.billing.core.errors import InvalidInputError, NotFoundError
from saltgate.billing.core.fields import checked_currency
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.importing.cells import decimal_mark_of, read_amount, read_count, read_time
from saltgate.billing.prices.importing.schemas import ImportOptions, RowProblem
from saltgate.billing.prices.importing.table import RATES, WRITE_PREFIX, Row, Table
from saltgate.billing.prices.kinds import may_be_an_encoder
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.schemas import NewPrice, Rates

T = TypeVar("T")

_LONGEST_CELL = 200


class RowReader:
    """Reads rows into prices, and collects `problems`, so that one run names them all."""

    def __init__(self, table: Table, options: ImportOptions, zone: tzinfo) -> None:
        self.problems: list[RowProblem] = []
        rates = [text for row in table.rows for text in _rates(row).values() if len(text) <= _LONGEST_CELL]
        self._mark = options.decimal or decimal_mark_of(rates)
        if self._mark is None and table.delimiter == "," and not any("," in text for text in rates):
            self._mark = "point"
        self._read_time = partial(read_time, zone=zone, order=options.date_order)

    async def read(self, tx: Transaction, row: Row) -> NewPrice | None:
        known_problems = len(self.problems)
        if row.strays:
            self.note(row, None, f"{row.strays[0][:80]!r} is under no heading. Is a comma not in quotes?")
            return None
        has_input_alone = _rates(row).keys() == {"input"} and await may_be_an_encoder(
            tx, row.cells.get("model", "")
        )
        for column in ("model",) if has_input_alone else ("model", *RATES):
            if column not in row.cells:
                self.note(row, column, "It is empty.")
        tenant_id, currency = await self._tenant(tx, row)
        currency = self._cell(row, "currency", checked_currency) or currency
        read_rate = partial(read_amount, currency=currency, mark=self._mark)
        rates = {name: rate for name in _rates(row) if (rate := self._cell(row, name, read_rate)) is not None}
        start = self._cell(row, "effective_from", self._read_time)
        model, shortest = self._cell(row, "model", _model), self._cell(row, "min_cache_tokens", read_count)
        implicit_ttl = self._cell(row, "implicit_ttl", str.lower)
        if len(self.problems) > known_problems:
            return None
        unit_rates = {meter: rates.pop(meter) for meter in unit_meters() if meter in rates}
        writes = {name.removeprefix(WRITE_PREFIX): rate for name, rate in rates.items() if name not in RATES}
        per_million = Rates(rates["input"], rates.get("output"), rates.get("cache_read"), writes)
        price = NewPrice(str(model), per_million, tenant_id, currency, start, unit_rates=unit_rates or UNSET)
        if shortest is not None:
            price = replace(price, min_cache_tokens=shortest)
        if implicit_ttl:
            price = replace(price, implicit_ttl=None if implicit_ttl == "off" else implicit_ttl)
        return price

    def note(self, row: Row, column: str | None, message: object) -> None:
        self.problems.append(RowProblem(row.number, column, str(message)))

    async def _tenant(self, tx: Transaction, row: Row) -> tuple[str | None, str]:
        """The id and currency of the row's tenant, or those of a list price."""
        if name := self._cell(row, "tenant", str):
            try:
                tenant = await get_tenant(tx, await tenant_id_of(tx, name))
                return tenant.id, tenant.currency
            except (InvalidInputError, NotFoundError) as error:
                self.note(row, "tenant", error)
        return None, "USD"

    def _cell(self, row: Row, column: str, read: Callable[[str], T]) -> T | None:
        try:
            if len(text := row.cells.get(column, "")) > _LONGEST_CELL:
                raise ValueError(f"It has more than {_LONGEST_CELL} characters. Is a quote not closed?")
            return read(text) if text else None
        except (ValueError, InvalidInputError) as error:
            self.note(row, column, error)
            return None


def _rates(row: Row) -> dict[str, str]:
    named = *RATES, *unit_meters()
    return {name: text for name, text in row.cells.items() if name in named or name.startswith(WRITE_PREFIX)}


def _model(text: str) -> str:
    if text.lower().rstrip(":") in ("total", "totals", "subtotal", "grand total", "sum", "average"):
        raise ValueError(f"{text!r} sums up the other rows; remove it.")
    return text
