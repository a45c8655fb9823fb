"""Receipts, and the bound on their replies. One that has lost its reply still keeps a retry from a bill."""

from collections.abc import Sequence

from sqlalchemy import func, select

from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.schemas import Receipt
from saltgate.billing.metering.tables import receipts, usage_records
from saltgate.billing.metering.throttling import throttled_write

MOST_REPLY_BYTES = 2 * 10**9  # of one tenant
DROPPED_REPLY = b""

_DROPPED_AT_ONCE = 50

_columns = receipts.c
_reply_size = func.length(_columns.reply)


async def find_receipt(tx: Transaction, tenant_id: str, key_hash: bytes) -> Receipt | None:
    """A receipt that is found is durable once the transaction has ended, and may then be answered from."""
    query = select(receipts).where(
        _columns.tenant_id == tenant_id, _columns.key_hash == key_hash, _columns.expires_at > tx.now
    )
    if (row := (await tx.connection.execute(query)).mappings().first()) is None:
        return None
    await tx.end_durably()
    return Receipt(**row)


async def delete_expired_receipts(tx: Transaction) -> None:
    await tx.delete(receipts, _columns.expires_at <= tx.now)


async def drop_replies(tx: Transaction, tenant_id: str, key_hashes: Sequence[bytes]) -> None:
    are_these = _columns.tenant_id == tenant_id, _columns.key_hash.in_(key_hashes)
    await tx.update(receipts, *are_these, _reply_size > 0, reply=DROPPED_REPLY)


async def drop_excess_replies(database: Database) -> None:
    """Drop the oldest replies of each tenant that has more than `MOST_REPLY_BYTES`."""
    by_tenant = select(_columns.tenant_id).group_by(_columns.tenant_id)
    async with database.read() as tx:
        over = await tx.connection.scalars(by_tenant.having(func.sum(_reply_size) > MOST_REPLY_BYTES))
        excess = {tenant_id: await _excess_of(tx, tenant_id) for tenant_id in over.all()}
    for tenant_id, key_hashes in excess.items():
        for start in range(0, len(key_hashes), _DROPPED_AT_ONCE):
            async with throttled_write(database) as tx:
                await drop_replies(tx, tenant_id, key_hashes[start : start + _DROPPED_AT_ONCE])


async def _excess_of(tx: Transaction, tenant_id: str) -> Sequence[bytes]:
    """The keys of the replies that do not fit. A batch needs its own until it has stored them as results."""
    # By id and not by expiry, which SQLite could reach only by reading through each reply.
    with_newer = func.sum(_reply_size).over(order_by=_columns.request_id.desc())
    kept = (
        select(_columns.key_hash, with_newer.label("size"))
        .join(usage_records, usage_records.c.id == _columns.request_id)
        .where(_columns.tenant_id == tenant_id, _reply_size > 0, usage_records.c.tier != "batch")
        .subquery()
    )
    return (await tx.connection.scalars(select(kept.c.key_hash).where(kept.c.size > MOST_REPLY_BYTES))).all()
