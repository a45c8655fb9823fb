"""Gaps in document numbers after a restore: those issued since the backup must not be used again."""

from typing import Literal, get_args

from sqlalchemy import BigInteger, Column, Table, Text, select

from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.transaction import Transaction, replace_existing
from saltgate.billing.invoices.tables import document_numbers

Series = Literal["invoice", "credit_note"]

# The numbers past `after`, up to `last`, are lost. Without a `last`, the operator has yet to give it.
number_gaps = Table(
    "number_gaps",
    metadata,
    Column("series", Text, primary_key=True),
    Column("after", BigInteger, primary_key=True, autoincrement=False),
    Column("last", BigInteger),
)


def how_to_confirm(series: Series) -> str:
    return f"`saltgate confirm-numbers --last-{series.replace('_', '-')} NUMBER`"


async def mark_numbers_unconfirmed(tx: Transaction) -> None:
    """Stop every series until the operator confirms its last number."""
    for series in get_args(Series):
        await _record_gap(tx, series, await last_number(tx, series), None)


async def confirm_last_number(tx: Transaction, series: Series, last: int) -> None:
    counter = document_numbers.c.series == series
    known = await tx.scalar_one(select(document_numbers.c.last).where(counter).with_for_update())
    if last < known:
        raise InvalidInputError(f"The last {_noun(series)} cannot be number {last}: {known} has been used.")
    await _record_gap(tx, series, known, last)
    await tx.update(document_numbers, counter, last=last)


async def last_number(tx: Transaction, series: Series) -> int:
    return int(await tx.scalar_one(select(document_numbers.c.last).filter_by(series=series)))


async def unconfirmed_series(tx: Transaction) -> list[Series]:
    in_doubt = select(number_gaps.c.series).where(number_gaps.c.last.is_(None))
    return list(await tx.connection.scalars(in_doubt.order_by(number_gaps.c.series.desc())))


async def refuse_if_unconfirmed(tx: Transaction, series: Series) -> None:
    if series in await unconfirmed_series(tx):
        raise ConflictError(
            f"The database was restored from a backup, so the next {_noun(series)} number may have been "
            f"used. Give the last one that was issued with {how_to_confirm(series)}."
        )


async def numbers_on_file(tx: Transaction, series: Series) -> list[int]:
    """The numbers that this database's documents should have, in order."""
    gaps = select(number_gaps.c.after, number_gaps.c.last).filter_by(series=series).order_by("after")
    numbers: list[int] = []
    start = 1
    for after, last in await tx.connection.execute(gaps):
        numbers += range(start, after + 1)
        start = (last or after) + 1
    return [*numbers, *range(start, await last_number(tx, series) + 1)]


async def _record_gap(tx: Transaction, series: Series, after: int, last: int | None) -> None:
    gap = {"series": series, "after": after, "last": last}
    await tx.connection.execute(tx.upsert(number_gaps, replace_existing), gap)


def _noun(series: Series) -> str:
    return series.replace("_", " ")
