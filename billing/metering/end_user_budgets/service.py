"""Changes to end users' budgets. The audit log cannot be erased, so it gets ids and never names."""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant, get_tenant_locked
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.fields import with_changes
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.metering.attribution.names import checked_end_user
from saltgate.billing.metering.end_user_budgets import repository
from saltgate.billing.metering.end_user_budgets.repository import get_policy, own_budgets, policies
from saltgate.billing.metering.end_user_budgets.schemas import (
    MOST_OWN_BUDGETS,
    BudgetPolicy,
    DefaultBudget,
    DefaultBudgetChange,
    EndUserBudget,
    NewEndUserBudget,
)


class _Audited(Struct, frozen=True):
    monthly_budget: Amount | str

    @classmethod
    def of(cls, budget: EndUserBudget) -> "_Audited":
        return cls("no limit" if budget.monthly_budget is None else budget.monthly_budget)


async def get_default(tx: Transaction, tenant_id: str) -> DefaultBudget:
    await get_tenant(tx, tenant_id)
    policy = await get_policy(tx, tenant_id)
    return DefaultBudget(policy.monthly_budget, policy.allow_no_end_user)


async def update_default(tx: Transaction, tenant_id: str, change: DefaultBudgetChange) -> DefaultBudget:
    before = await _locked_policy(tx, tenant_id)
    await _save(tx, with_changes(before, change))
    await audit(tx, "end_user_default_budget.update", tenant_id, tenant_id, change, before=before)
    return await get_default(tx, tenant_id)


async def set_budget(tx: Transaction, tenant_id: str, new: NewEndUserBudget) -> EndUserBudget:
    """Give an end user a budget of its own, or change the one that it has."""
    end_user, policy = checked_end_user(new.end_user), await _locked_policy(tx, tenant_id)
    before = (await repository.find_own_budgets(tx, tenant_id, [end_user])).get(end_user)
    if before:
        budget = replace(before, monthly_budget=new.monthly_budget)
    elif policy.own_budgets < MOST_OWN_BUDGETS:
        budget = EndUserBudget(new_id("eub", tx.now), tenant_id, end_user, new.monthly_budget, tx.now)
        policy = replace(policy, own_budgets=policy.own_budgets + 1)
    else:
        raise ConflictError(f"At most {MOST_OWN_BUDGETS:,} end users may have budgets of their own.")
    await tx.put(own_budgets, budget)
    await _save(tx, policy)
    was = _Audited.of(before) if before else None
    await audit(tx, "end_user_budget.set", tenant_id, budget.id, _Audited.of(budget), before=was)
    return budget


async def remove_budget(tx: Transaction, tenant_id: str, budget_id: str) -> EndUserBudget:
    """Put an end user back under the default."""
    policy = await _locked_policy(tx, tenant_id)
    budget = await repository.get_own_budget(tx, tenant_id, budget_id)
    await tx.delete(own_budgets, own_budgets.c.id == budget.id)
    await _save(tx, replace(policy, own_budgets=policy.own_budgets - 1))
    await audit(tx, "end_user_budget.remove", tenant_id, budget.id, before=_Audited.of(budget))
    return budget


async def follow_erasure(tx: Transaction, tenant_id: str, end_user: str | None = None) -> None:
    """Delete the budget of an erased end user, or those of all, and have workers read their totals again.

    Call it once their spending is deleted. The default names nobody, so it stays.
    """
    if (policy := await _locked_policy(tx, tenant_id)).has_budgets:
        deleted = await tx.delete(own_budgets, *matching(own_budgets, tenant_id=tenant_id, end_user=end_user))
        left = 0 if end_user is None else policy.own_budgets - deleted
        await _save(tx, replace(policy, own_budgets=left, generation=policy.generation + 1))


async def _locked_policy(tx: Transaction, tenant_id: str) -> BudgetPolicy:
    await get_tenant_locked(tx, tenant_id)
    return await get_policy(tx, tenant_id)


async def _save(tx: Transaction, policy: BudgetPolicy) -> None:
    if not policy.has_budgets:  # workers now stop reporting its totals
        policy = replace(policy, generation=policy.generation + 1)
    secret = policy.secret or secrets.token_bytes(32)
    await tx.put(policies, replace(policy, secret=secret, revision=await next_revision(tx)))
