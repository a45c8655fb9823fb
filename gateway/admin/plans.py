from litestar import Router, get, patch, post
from litestar.params import FromPath, JSONBody

from saltgate.billing.accounts import plans
from saltgate.billing.accounts.plans import NewPlan, Plan, PlanChange
from saltgate.billing.core.store.transaction import Page
from saltgate.gateway.admin.scope import Db
from saltgate.gateway.http.dependencies import InjectedPage


@post()
async def create_plan(db: Db, data: JSONBody[NewPlan]) -> Plan:
    """Create a plan. A tenant joins it through its `plan_id`."""
    return await db.change(plans.create_plan, data)


@get()
async def list_plans(db: Db, page: InjectedPage) -> Page[Plan]:
    return await db.read(plans.list_plans, page)


@get("/{plan_id:str}")
async def get_plan(db: Db, plan_id: FromPath[str]) -> Plan:
    return await db.read(plans.get_plan, plan_id)


@patch("/{plan_id:str}")
async def update_plan(db: Db, plan_id: FromPath[str], data: JSONBody[PlanChange]) -> Plan:
    return await db.change(plans.update_plan, plan_id, data)


router = Router("/plans", route_handlers=[create_plan, list_plans, get_plan, update_plan], tags=["Plans"])
