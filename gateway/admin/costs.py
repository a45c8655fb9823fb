from typing import Annotated

from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter
from msgspec import UNSET
from msgspec.structs import asdict

from saltgate.billing.core.store.transaction import Page
from saltgate.billing.costs import repository, service
from saltgate.billing.costs.break_even import BreakEvenReport, WhatIf, break_even_report
from saltgate.billing.costs.margins import MarginReport, margin_report
from saltgate.billing.costs.query import MarginQuery
from saltgate.billing.costs.schemas import Cost, CostEnd, CostWithWarnings, NewCost
from saltgate.gateway.admin.scope import Actor, Db, TenantScope, Warnings
from saltgate.gateway.admin.usage import From, Timezone, To
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices

_Exchange = Annotated[
    list[str] | None, QueryParameter(description="Rates to convert at, such as EUR:USD:1.08.")
]
_GroupBy = Annotated[list[str] | None, QueryParameter(description="Any of model, member and tenant.")]


class WithdrawnCost(Cost, frozen=True):
    """It has `warnings` if a cost that it had corrected applies again."""

    warnings: Warnings = UNSET


@post("/costs")
async def create_cost(services: InjectedServices, actor: Actor, data: JSONBody[NewCost]) -> CostWithWarnings:
    """Set what a member costs. It takes over from the member's last cost, and may start in the past."""
    async with services.change(actor) as tx:
        return CostWithWarnings(**asdict(await service.create_cost(tx, data)), warnings=tx.warnings)


@get("/costs")
async def list_costs(
    db: Db, page: InjectedPage, model: FromQuery[str | None] = None, member: FromQuery[str | None] = None
) -> Page[Cost]:
    return await db.read(repository.list_costs, page, model=model or None, member=member or None)


@get("/costs/{cost_id:str}")
async def get_cost(db: Db, cost_id: FromPath[str]) -> Cost:
    return await db.read(repository.get_cost, cost_id)


@post("/costs/{cost_id:str}/end", status_code=200)
async def end_cost(db: Db, cost_id: FromPath[str], data: JSONBody[CostEnd | None] = None) -> Cost:
    """End a cost, or move its end. The member then has no cost."""
    return await db.change(service.end_cost, cost_id, data or CostEnd())


@delete("/costs/{cost_id:str}/end", status_code=200)
async def cancel_cost_end(db: Db, cost_id: FromPath[str]) -> Cost:
    """Let a cost run on until the next one starts."""
    return await db.change(service.cancel_cost_end, cost_id)


@delete("/costs/{cost_id:str}", status_code=200)
async def withdraw_cost(db: Db, cost_id: FromPath[str]) -> WithdrawnCost:
    """Take back a cost that was a mistake. Reports are then as if it had never been set."""
    return await db.change_with_warnings(WithdrawnCost, service.withdraw_cost, cost_id)


@get("/margins")
async def get_margins(
    services: InjectedServices,
    tenant_scope: TenantScope,
    start: From = "",
    end: To = "",
    model: FromQuery[str | None] = None,
    group_by: _GroupBy = None,
    exchange: _Exchange = None,
    timezone: Timezone = "",
) -> MarginReport:
    """Revenue, cost and margin, with warnings. Without `from`, it is the 30 days before `to`."""
    query = MarginQuery.parse(
        start=start,
        end=end,
        timezone=timezone or services.catalog.timezone,
        exchange=exchange or [],
        model=model,
        tenant_id=tenant_scope,
        group_by=group_by or [],
    )
    async with services.database.snapshot() as tx:
        return await margin_report(tx, query)


@get("/margins/break-even")
async def get_break_even(
    services: InjectedServices,
    start: From = "",
    end: To = "",
    model: FromQuery[str | None] = None,
    exchange: _Exchange = None,
    timezone: Timezone = "",
) -> BreakEvenReport:
    """The volume from which each hourly member beats each that is paid by the token."""
    zone = timezone or services.catalog.timezone
    query = MarginQuery.parse(start=start, end=end, timezone=zone, exchange=exchange or [], model=model)
    async with services.database.snapshot() as tx:
        return await break_even_report(tx, query)


@post("/margins/break-even", status_code=200)
async def try_break_even(
    services: InjectedServices,
    data: JSONBody[WhatIf],
    start: From = "",
    end: To = "",
    exchange: _Exchange = None,
    timezone: Timezone = "",
) -> BreakEvenReport:
    """The same for one model, with costs that it might have. It stores nothing."""
    zone = timezone or services.catalog.timezone
    query = MarginQuery.parse(start=start, end=end, timezone=zone, exchange=exchange or [])
    async with services.database.snapshot() as tx:
        return await break_even_report(tx, query, data)


router = Router(
    "/",
    route_handlers=[
        *(create_cost, list_costs, get_cost, end_cost, cancel_cost_end, withdraw_cost),
        *(get_margins, get_break_even, try_break_even),
    ],
    tags=["Costs"],
)
