"""Budgets of a tenant's end users. Their names go in bodies and queries, since paths are logged."""

from typing import Annotated

from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from saltgate.billing.core.store.transaction import MAX_PAGE_SIZE, Page
from saltgate.billing.metering.end_user_budgets import service, uses
from saltgate.billing.metering.end_user_budgets.schemas import (
    DefaultBudget,
    DefaultBudgetChange,
    EndUserBudget,
    EndUserBudgetUse,
    NewEndUserBudget,
)
from saltgate.gateway.admin.scope import PATH_SCOPE, Db, OneTenant
from saltgate.gateway.http.access import NEEDS_MANAGEMENT_KEY
from saltgate.gateway.http.dependencies import InjectedPage


@get("/default")
async def get_default_budget(db: Db, tenant_scope: OneTenant) -> DefaultBudget:
    return await db.read(service.get_default, tenant_scope)


@patch("/default", opt=NEEDS_MANAGEMENT_KEY)
async def update_default_budget(
    db: Db, tenant_scope: OneTenant, data: JSONBody[DefaultBudgetChange]
) -> DefaultBudget:
    """Set what every end user may spend in a month. It counts what each has spent in this one."""
    return await db.change(service.update_default, tenant_scope, data)


@get("/spending")
async def list_end_user_spending(
    db: Db,
    tenant_scope: OneTenant,
    end_user: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=MAX_PAGE_SIZE)] = 100,
) -> Page[EndUserBudgetUse]:
    """What `end_user` has spent in this month and has left, or without it those who have spent most."""
    return Page(await db.read(uses.list_spending, tenant_scope, end_user, limit), None)


@get()
async def list_end_user_budgets(
    db: Db, tenant_scope: OneTenant, page: InjectedPage
) -> Page[EndUserBudgetUse]:
    """The end users that have budgets of their own."""
    return await db.read(uses.list_own_budgets, tenant_scope, page)


@post(status_code=200, opt=NEEDS_MANAGEMENT_KEY)
async def set_end_user_budget(
    db: Db, tenant_scope: OneTenant, data: JSONBody[NewEndUserBudget]
) -> EndUserBudget:
    """Give an end user a budget of its own, or change the one that it has."""
    return await db.change(service.set_budget, tenant_scope, data)


@delete("/{budget_id:str}", status_code=200, opt=NEEDS_MANAGEMENT_KEY)
async def remove_end_user_budget(db: Db, tenant_scope: OneTenant, budget_id: FromPath[str]) -> EndUserBudget:
    """Put an end user back under the default."""
    return await db.change(service.remove_budget, tenant_scope, budget_id)


account_router = Router(
    "/end-user-budgets",
    route_handlers=[
        get_default_budget,
        update_default_budget,
        list_end_user_spending,
        list_end_user_budgets,
        set_end_user_budget,
        remove_end_user_budget,
    ],
)
operator_router = Router(
    "/tenants/{tenant_id:str}", route_handlers=[account_router], dependencies=PATH_SCOPE, tags=["Tenants"]
)
