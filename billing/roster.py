"""The workers that may have requests running. It tells who must be heard from before limits are rebuilt."""

from collections.abc import Collection

from sqlalchemy import Column, Table, Text, select

from billing.store.columns import metadata
from billing.store.transaction import Transaction

workers = Table("workers", metadata, Column("id", Text, primary_key=True))


async def enrol(tx: Transaction, worker_id: str) -> None:
    await strike_off(tx, [worker_id])
    await tx.connection.execute(workers.insert().values(id=worker_id))


async def strike_off(tx: Transaction, worker_ids: Collection[str]) -> None:
    await tx.connection.execute(workers.delete().where(workers.c.id.in_(worker_ids)))


async def enrolled(tx: Transaction) -> list[str]:
    return list(await tx.connection.scalars(select(workers.c.id)))
