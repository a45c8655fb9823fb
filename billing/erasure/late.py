"""A request that was running or in a spool when its tenant was erased is billed, but leaves no content."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from sqlalchemy import select

from billing.accounts.schemas import Standing
from billing.accounts.tables import tenants
from billing.batches.tables import batches
from billing.metering.schemas import Posting
from billing.store.transaction import Transaction


async def not_erased(
    tx: Transaction, postings: Iterable[Posting], locked: Mapping[str, Standing]
) -> list[Posting]:
    """Those whose receipts and prompts' hashes may be stored."""
    kept = []
    for posting in postings:
        record = posting.record
        if not (
            locked[record.tenant_id].erased_at
            and await is_erased(tx, record.tenant_id, record.created_at, is_batch=record.tier == "batch")
        ):
            kept.append(posting)
    return kept


async def is_erased(tx: Transaction, tenant_id: str, began_at: datetime, *, is_batch: bool) -> bool:
    """Ask with the tenant locked, or after inserting a row that refers to it. An erasure waits for either."""
    erased_at = await tx.connection.scalar(select(tenants.c.erased_at).where(tenants.c.id == tenant_id))
    if erased_at is None:
        return False
    if is_batch and began_at > erased_at:  # a worker starts lines until it hears that their batch is gone
        later = select(batches.c.id).where(batches.c.tenant_id == tenant_id, batches.c.created_at > erased_at)
        return await tx.connection.scalar(later.limit(1)) is None
    return bool(began_at <= erased_at)
