"""The mark on an SQLite file whose data lives on elsewhere. It is no part of the schema."""

from collections.abc import Iterable
from itertools import product

from sqlalchemy import Column, MetaData, Table, Text, inspect, select

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.transaction import Transaction

_moved = Table("moved", MetaData(), Column("destination", Text, nullable=False))


async def mark_as_moved(tx: Transaction, tables: Iterable[str], destination: str) -> None:
    await tx.connection.run_sync(_moved.create)
    await tx.connection.execute(_moved.insert().values(destination=destination))
    # For a process that has the file open already. No such function exists, which reads as an outage and
    # sends usage to the spool. A RAISE would read as a record that can never be written.
    for table, action in product(tables, ("insert", "update", "delete")):
        await tx.connection.exec_driver_sql(
            f'CREATE TRIGGER "moved_{table}_{action}" BEFORE {action} ON "{table}" '
            "BEGIN SELECT this_database_was_moved(); END"
        )


async def refuse_if_moved(tx: Transaction) -> None:
    if not tx.is_postgresql and await tx.connection.run_sync(lambda one: inspect(one).has_table(_moved.name)):
        destination = await tx.connection.scalar(select(_moved))
        raise StoreError(
            f"this database was moved to {destination}; give that as --database-url, "
            "SALTGATE_DATABASE_URL, or database_url in saltgate.toml"
        )
