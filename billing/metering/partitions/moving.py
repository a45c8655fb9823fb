"""Carries a few records across a change of partitions, in its transaction."""

from sqlalchemy import text

from saltgate.billing.core.store.transaction import Transaction

MOST_MOVED = 5000  # commits wait meanwhile

_PUT_BACK = text("INSERT INTO usage_records SELECT * FROM unnest(CAST(:rows AS text[])::usage_records[])")


async def take_out(tx: Transaction, condition: str, **parameters: object) -> list[str]:
    """Delete records, and return each in PostgreSQL's own text form, which loses nothing."""
    deletion = text(f"DELETE FROM usage_records WHERE {condition} RETURNING usage_records::text")
    return list(await tx.connection.scalars(deletion, parameters))


async def put_back(tx: Transaction, rows: list[str]) -> None:
    if rows:
        await tx.connection.execute(_PUT_BACK, {"rows": rows})
