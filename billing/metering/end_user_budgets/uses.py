"""What end users have spent of their budgets in this month, and have left."""

from collections.abc import Sequence

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction
from saltgate.billing.metering.attribution.names import checked_end_user
from saltgate.billing.metering.end_user_budgets import totals
from saltgate.billing.metering.end_user_budgets.repository import find_own_budgets, get_policy, own_budgets
from saltgate.billing.metering.end_user_budgets.schemas import EndUserBudget, EndUserBudgetUse


async def list_own_budgets(tx: Transaction, tenant_id: str, request: PageRequest) -> Page[EndUserBudgetUse]:
    """The end users that have budgets of their own, newest first."""
    page = await tx.page(own_budgets, EndUserBudget, request, own_budgets.c.tenant_id == tenant_id)
    return Page(await _uses_of(tx, tenant_id, [one.end_user for one in page.data]), page.next_cursor)


async def list_spending(
    tx: Transaction, tenant_id: str, end_user: str | None, limit: int
) -> list[EndUserBudgetUse]:
    """One end user, whether it has spent anything or not, or else those who have spent most."""
    if end_user is not None:
        return await _uses_of(tx, tenant_id, [checked_end_user(end_user)])
    month = (await get_calendar(tx)).month_of(tx.now)
    return await _uses_of(tx, tenant_id, list(await totals.top_spenders(tx, tenant_id, month.name, limit)))


async def _uses_of(tx: Transaction, tenant_id: str, end_users: Sequence[str]) -> list[EndUserBudgetUse]:
    tenant, month = await get_tenant(tx, tenant_id), (await get_calendar(tx)).month_of(tx.now)
    policy, own = await get_policy(tx, tenant_id), await find_own_budgets(tx, tenant_id, end_users)
    spending = await totals.spent_by(tx, tenant_id, month.name, end_users)
    uses = []
    for name in end_users:
        budget, spent = own.get(name, policy).monthly_budget, spending.get(name, Amount())
        left = None if budget is None else max(budget - spent, Amount())
        budget_id = own[name].id if name in own else None
        uses.append(EndUserBudgetUse(name, budget_id, budget, spent, left, tenant.currency, month.end))
    return uses
