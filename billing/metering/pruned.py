"""What readers of request records must know of those that pruning has deleted."""

from datetime import datetime

from sqlalchemy import select

from billing.errors import InvalidInputError
from billing.metering.rollups import round_down
from billing.metering.tables import pruned_usage, pruning
from billing.store.transaction import Transaction, matching


async def pruning_horizon(tx: Transaction) -> datetime | None:
    """The record of a request that was admitted before this may be gone. No later one is."""
    horizon: datetime | None = await tx.connection.scalar(select(pruning.c.horizon))
    return horizon


async def refuse_if_pruned(
    tx: Transaction,
    tenant_id: str | None,
    start: datetime | None,
    end: datetime | None,
    *,
    param: str,
    instead: str,
) -> None:
    """Ask after reading the records, so that a pruning meanwhile is noticed too."""
    query = select(1).select_from(pruned_usage).where(*matching(pruned_usage, tenant_id=tenant_id))
    if start:
        query = query.where(pruned_usage.c.start >= round_down(start))
    if end:
        query = query.where(pruned_usage.c.start < end)
    if await tx.connection.scalar(query.limit(1)) and (horizon := await pruning_horizon(tx)):
        raise InvalidInputError(
            f"{pruned_before(horizon)} Set '{param}' to that or later, or {instead}.", param=param
        )


def pruned_before(horizon: datetime) -> str:
    return f"Records of requests from before {horizon:%Y-%m-%dT%H:%M:%SZ} have been deleted."
