from collections.abc import Collection

from sqlalchemy import BigInteger, Column, ForeignKey, Index, UniqueConstraint, select

from saltgate.billing.accounts.tables import tenant_table_of, tenants
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.end_user_budgets.schemas import BudgetPolicy, EndUserBudget

policies = table_of(
    "end_user_budget_policies",
    BudgetPolicy,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Index(None, "revision"),  # what changed since a worker last looked
)

own_budgets = tenant_table_of(
    "end_user_budgets", EndUserBudget, UniqueConstraint("tenant_id", "end_user"), noun="end user's budget"
)


async def get_policy(tx: Transaction, tenant_id: str) -> BudgetPolicy:
    found = await tx.connection.execute(select(policies).where(policies.c.tenant_id == tenant_id))
    return BudgetPolicy(**row) if (row := found.mappings().first()) else BudgetPolicy(tenant_id=tenant_id)


async def policies_changed_since(tx: Transaction, revision: int) -> list[BudgetPolicy]:
    found = await tx.connection.execute(select(policies).where(policies.c.revision > revision))
    return [BudgetPolicy(**row) for row in found.mappings()]


async def get_own_budget(tx: Transaction, tenant_id: str, budget_id: str) -> EndUserBudget:
    return await tx.get(own_budgets, EndUserBudget, budget_id, own_budgets.c.tenant_id == tenant_id)


async def find_own_budgets(
    tx: Transaction, tenant_id: str, end_users: Collection[str]
) -> dict[str, EndUserBudget]:
    """The budgets of those of the end users that have their own, by name."""
    theirs = own_budgets.c.tenant_id == tenant_id, own_budgets.c.end_user.in_(end_users)
    found = await tx.connection.execute(select(own_budgets).where(*theirs))
    return {row.end_user: EndUserBudget(**row) for row in found.mappings()}
