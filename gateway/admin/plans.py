from litestar import Router, get, patch, post
from litestar.params import FromPath, JSONBody

from billing.plans import repository, service
from billing.plans.schemas import NewPlan, Plan, PlanChange
from billing.store.transaction import Page
from gateway.admin.scope import Actor
from gateway.http.dependencies import InjectedPage, InjectedServices


@post()
async def create_plan(services: InjectedServices, actor: Actor, data: JSONBody[NewPlan]) -> Plan:
    """A tenant joins it through its `plan_id`."""
    async with services.change(actor) as tx:
        return await service.create_plan(tx, data)


@get()
async def list_plans(services: InjectedServices, page: InjectedPage) -> Page[Plan]:
    async with services.database.read() as tx:
        return await repository.list_plans(tx, page)


@get("/{plan_id:str}")
async def get_plan(services: InjectedServices, plan_id: FromPath[str]) -> Plan:
    async with services.database.read() as tx:
        return await repository.get_plan(tx, plan_id)


@patch("/{plan_id:str}")
async def update_plan(
    services: InjectedServices, actor: Actor, plan_id: FromPath[str], data: JSONBody[PlanChange]
) -> Plan:
    async with services.change(actor) as tx:
        return await service.update_plan(tx, plan_id, data)


router = Router("/plans", route_handlers=[create_plan, list_plans, get_plan, update_plan], tags=["Plans"])
