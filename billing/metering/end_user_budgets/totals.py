"""What end users have spent in a month, as their budgets need it."""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.content.erased import is_erased
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution.names import OTHERS
from saltgate.billing.metering.attribution.service import is_end_user_erased, open_end_user
from saltgate.billing.metering.attribution.tables import attributed_spending
from saltgate.billing.metering.end_user_budgets.repository import find_own_budgets
from saltgate.billing.metering.spending import EndUserTotal

_SPENT = select(attributed_spending.c.name, attributed_spending.c.spent)


async def read_total(tx: Transaction, total: EndUserTotal) -> Amount | None:
    """What was spent, or `None` if the end user is not yet counted in that month."""
    return (await spent_by(tx, total.tenant_id, total.month, [total.end_user])).get(total.end_user)


async def open_total(tx: Transaction, total: EndUserTotal, admitted_at: datetime) -> Amount | None:
    """Count an end user in a month, so that none of its costs can go to `OTHERS`, and return what it spent.

    Returns `None` if the month has no room for it. One with a budget of its own always has room.
    A request that was admitted before an erasure does not bring the name back.
    """
    tenant_id, month, end_user = total
    await lock_tenants(tx, [tenant_id])
    is_tenant_erased = await is_erased(tx, tenant_id, admitted_at, is_batch=False)
    if is_tenant_erased or await is_end_user_erased(tx, tenant_id, end_user, admitted_at):
        return await read_total(tx, total) or Amount()
    has_own = bool(await find_own_budgets(tx, tenant_id, [end_user]))
    return await open_end_user(tx, tenant_id, month, end_user, past_bound=has_own)


async def spent_by(
    tx: Transaction, tenant_id: str, month: str, end_users: Collection[str]
) -> dict[str, Amount]:
    where = *_of_end_users(tenant_id, month), attributed_spending.c.name.in_(end_users)
    return {row.name: row.spent for row in await tx.connection.execute(_SPENT.where(*where))}


async def top_spenders(tx: Transaction, tenant_id: str, month: str, limit: int) -> dict[str, Amount]:
    """The end users who spent most, in that order."""
    where = *_of_end_users(tenant_id, month), attributed_spending.c.name != OTHERS
    query = _SPENT.where(*where).order_by(attributed_spending.c.weight.desc()).limit(limit)
    return {row.name: row.spent for row in await tx.connection.execute(query)}


def _of_end_users(tenant_id: str, month: str) -> list[ColumnElement[bool]]:
    return matching(attributed_spending, tenant_id=tenant_id, kind="end_user", month=month)
