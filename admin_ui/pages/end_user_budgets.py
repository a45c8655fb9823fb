"""The budgets of a tenant's end users, and what each has spent and has left."""

from saltgate.admin_ui.access import EVERYONE, OWNERS
from saltgate.admin_ui.forms.fields import Choice, Field, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import money_text
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.end_user_budgets import repository, service, uses
from saltgate.billing.metering.end_user_budgets.schemas import (
    DefaultBudget,
    DefaultBudgetChange,
    EndUserBudgetUse,
    NewEndUserBudget,
)

_TOP_SPENDERS = 50


@view("/tenants/{tenant_id}/budgets", EVERYONE)
async def show_budgets(visit: Visit, tenant_id: str) -> Page:
    wanted = visit.query.get("end_user") or None
    async with visit.read() as tx:
        return visit.show(
            "end_user_budgets.html",
            tenant=await get_tenant(tx, tenant_id),
            policy=await repository.get_policy(tx, tenant_id),
            month_start=(await get_calendar(tx)).month_of(tx.now).start,
            wanted=wanted,
            spenders=await uses.list_spending(tx, tenant_id, wanted, _TOP_SPENDERS),
            most_spenders=_TOP_SPENDERS,
            page=await uses.list_own_budgets(tx, tenant_id, visit.page_request),
        )


@form_view("/tenants/{tenant_id}/budgets/default", OWNERS)
async def edit_default(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, current = await get_tenant(tx, tenant_id), await service.get_default(tx, tenant_id)
    unnamed = Choice(
        "allow_no_end_user",
        "Requests with no end user",
        "While there is a default budget. No end user's budget limits those that are served.",
        options={False: "Are refused", True: "Are served"},
        if_empty=False,
    )
    form = Form(
        "Default budget for end users",
        [_amount_field(tenant), unnamed],
        back=_back(tenant),
        intro=f"It applies to each end user of {tenant.name} that has no budget of its own.",
        initial=current,
    )

    def confirm(saved: DefaultBudget) -> str:
        if not saved.requires_end_user or current.requires_end_user:
            return ""
        return (
            f"Each end user of {tenant.name} will have {_in_words(saved.monthly_budget, tenant)}, counting "
            "what it has spent in this one. Requests that name no end user will be refused."
        )

    return await visit.save(
        form,
        lambda tx: service.update_default(tx, tenant_id, form.change(DefaultBudgetChange)),
        lambda saved: f"By default, each end user has {_in_words(saved.monthly_budget, tenant)}.",
        confirm=confirm,
    )


@form_view("/tenants/{tenant_id}/budgets/set", OWNERS)
async def set_budget(visit: Visit, tenant_id: str) -> Page:
    async with visit.read() as tx:
        tenant, wanted = await get_tenant(tx, tenant_id), visit.query.get("end_user")
        current = (await uses.list_spending(tx, tenant_id, wanted, 1))[0] if wanted else None
    form = Form(
        "Budget for one end user",
        [Field("end_user", "End user", "As requests name it.", required=True), _amount_field(tenant)],
        back=_back(tenant),
        intro=f"It takes the place of the default budget of {tenant.name}. A budget of 0 stops the end user.",
        initial=current,
    )

    async def work(tx: Transaction) -> EndUserBudgetUse:
        new = form.new(NewEndUserBudget, monthly_budget=form.values["monthly_budget"])
        budget = await service.set_budget(tx, tenant_id, new)
        return (await uses.list_spending(tx, tenant_id, budget.end_user, 1))[0]

    return await visit.save(
        form,
        work,
        lambda use: (
            f"{use.end_user} has {_in_words(use.monthly_budget, tenant)}, and has spent "
            f"{money_text(use.spent, tenant.currency)} in this month."
        ),
    )


@form_view("/tenants/{tenant_id}/budgets/{budget_id}/remove", OWNERS)
async def remove_budget(visit: Visit, tenant_id: str, budget_id: str) -> Page:
    async with visit.read() as tx:
        tenant, default = await get_tenant(tx, tenant_id), await service.get_default(tx, tenant_id)
        budget = await repository.get_own_budget(tx, tenant_id, budget_id)
    was, then = (_in_words(one.monthly_budget, tenant) for one in (budget, default))
    form = Form(
        "Remove an end user's budget",
        submit="Remove budget",
        back=_back(tenant),
        intro=f"{budget.end_user}, an end user of {tenant.name}, has {was}. By default it will have {then}.",
        is_dangerous=True,
    )
    done = f"{budget.end_user} is under the default again, and has {then}."
    return await visit.save(form, lambda tx: service.remove_budget(tx, tenant_id, budget_id), done)


def _amount_field(tenant: Tenant) -> Money:
    return Money("monthly_budget", "Monthly budget", "Empty is no limit.", unit=tenant.currency)


def _in_words(budget: Amount | None, tenant: Tenant) -> str:
    return "no limit" if budget is None else f"{money_text(budget, tenant.currency)} a month"


def _back(tenant: Tenant) -> str:
    return f"/tenants/{tenant.id}/budgets"
