from collections.abc import Sequence

from sqlalchemy import select

from billing.metering.schemas import Receipt
from billing.metering.tables import receipts
from billing.store.transaction import Transaction, replace_existing, values_of


async def add_receipts(tx: Transaction, new: Sequence[Receipt]) -> None:
    """Each takes the place of an expired one with its key, which may not have been deleted yet."""
    await tx.connection.execute(
        tx.upsert(receipts, replace_existing), [values_of(receipt) for receipt in new]
    )


async def find_receipt(tx: Transaction, tenant_id: str, key_hash: bytes) -> Receipt | None:
    query = select(receipts).where(
        receipts.c.tenant_id == tenant_id, receipts.c.key_hash == key_hash, receipts.c.expires_at > tx.now
    )
    row = (await tx.connection.execute(query)).mappings().first()
    return Receipt(**row) if row else None


async def delete_expired_receipts(tx: Transaction) -> None:
    await tx.connection.execute(receipts.delete().where(receipts.c.expires_at <= tx.now))
