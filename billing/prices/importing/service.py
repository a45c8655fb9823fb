import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices import repository
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.importing.rows import RowReader
from saltgate.billing.prices.importing.schemas import ImportedPrice, ImportOptions, PriceImport, RowProblem
from saltgate.billing.prices.importing.table import Row, Table
from saltgate.billing.prices.mistakes import price_mistakes
from saltgate.billing.prices.schemas import NewPrice, Price
from saltgate.billing.prices.service import checked_price, create_price
from saltgate.billing.prices.timeline import refuse_the_past


class _Wanted(NamedTuple):
    row: Row
    new: NewPrice
    price: Price


async def import_prices(tx: Transaction, table: Table, options: ImportOptions) -> PriceImport:
    """Store all of a table's prices or none. Rows that change nothing are skipped, so it can be repeated."""
    zone = (await get_settings(tx)).zone
    reader = RowReader(table, options, zone)
    wanted = await _read(tx, table, reader)
    known = await repository.all_prices(tx)
    book, models = PriceBook(known, await repository.all_discounts(tx)), {price.model for price in known}
    changes, warnings = [], []
    for one in sorted(wanted, key=lambda one: one.price.effective_from):
        if _terms(book.latest(*_place(one.price), one.price.effective_from)) != _terms(one.price):
            try:
                refuse_the_past(one.price, tx.now)
            except InvalidInputError as error:
                reader.note(one.row, error.param, error)
            if one.price.model not in models:
                message = f"No model called {one.price.model!r} was served or priced before."
                warnings.append(RowProblem(one.row.number, "model", message))
            if _starts_again(book, one.price):
                message = "The tenant's own price has been ended. This row gives it one again."
                warnings.append(RowProblem(one.row.number, "tenant", message))
            for mistake in price_mistakes(book, one.price, zone):
                warnings.append(RowProblem(one.row.number, None, mistake.message))
            if before := book.paid_at_start_of(one.price):  # a file has no columns for these
                kept = {"tier_multipliers": before.tier_multipliers}
                one = _Wanted(one.row, replace(one.new, **kept), replace(one.price, **kept))
            book.update(one.price)
            changes.append(one)
    changes.sort(key=lambda one: one.row.number)

    applied = not (options.dry_run or reader.problems)
    return PriceImport(
        applied,
        [
            ImportedPrice(row.number, await create_price(tx, new) if applied else price)
            for row, new, price in changes
        ],
        sorted({one.row.number for one in wanted} - {one.row.number for one in changes}),
        sorted(warnings, key=lambda problem: problem.row),
        sorted(reader.problems, key=lambda problem: problem.row),
    )


async def _read(tx: Transaction, table: Table, reader: RowReader) -> list[_Wanted]:
    wanted: dict[object, _Wanted] = {}
    for row in table.rows:
        await asyncio.sleep(0)  # so that a long file stalls no stream
        if new := await reader.read(tx, row):
            try:
                price = await checked_price(tx, new)
            except InvalidInputError as error:
                reader.note(row, error.param, error)
                continue
            first = wanted.setdefault((_place(price), price.effective_from), _Wanted(row, new, price))
            if first.row is not row:
                message = f"Row {first.row.number} has the same model, tenant, currency and start."
                reader.note(row, None, message)
    return list(wanted.values())


def _starts_again(book: PriceBook, price: Price) -> bool:
    """A sheet that is kept and imported again may still have the row of a price that was ended since."""
    timeline, start = book.timeline_of(price), price.effective_from
    return timeline.at(start) is None and any(one.effective_from <= start for one in timeline.entries)


def _place(price: Price) -> tuple[str, str, str | None]:
    return price.model, price.currency, price.tenant_id


def _terms(price: Price | None) -> object:
    if price is None:
        return None
    return price.per_million, price.unit_rates, price.min_cache_tokens, price.implicit_ttl, price.starter
