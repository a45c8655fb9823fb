from litestar import Router, get, patch, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.accounts import plans
from saltgate.billing.accounts.plans import NewPlan, Plan, PlanChange
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.invoices import plan_corrections
from saltgate.billing.invoices.plan_corrections import CorrectedPlan, PlanCorrection
from saltgate.gateway.admin.scope import Db, Warnings
from saltgate.gateway.http.dependencies import InjectedPage


class SavedPlan(Plan, frozen=True):
    warnings: Warnings = UNSET


class SavedCorrection(CorrectedPlan, frozen=True):
    warnings: Warnings = UNSET


@post()
async def create_plan(db: Db, data: JSONBody[NewPlan]) -> SavedPlan:
    """Create a plan. A tenant joins it through its `plan_id`."""
    return await db.change_with_warnings(SavedPlan, plans.create_plan, data)


@get()
async def list_plans(db: Db, page: InjectedPage) -> Page[Plan]:
    return await db.read(plans.list_plans, page)


@get("/{plan_id:str}")
async def get_plan(db: Db, plan_id: FromPath[str]) -> Plan:
    return await db.read(plans.get_plan, plan_id)


@patch("/{plan_id:str}")
async def update_plan(db: Db, plan_id: FromPath[str], data: JSONBody[PlanChange]) -> SavedPlan:
    return await db.change_with_warnings(SavedPlan, plans.update_plan, plan_id, data)


@post("/{plan_id:str}/correct", status_code=200)
async def correct_plan(db: Db, plan_id: FromPath[str], data: JSONBody[PlanCorrection]) -> SavedCorrection:
    """Correct mistyped amounts, for all the time that tenants have spent on the plan."""
    return await db.change_with_warnings(SavedCorrection, plan_corrections.correct_plan, plan_id, data)


@get("/{plan_id:str}/tenants")
async def list_plan_tenants(db: Db, plan_id: FromPath[str], page: InjectedPage) -> Page[Tenant]:
    return await db.read(plans.tenants_on, plan_id, page)


router = Router(
    "/plans",
    route_handlers=[create_plan, list_plans, get_plan, update_plan, correct_plan, list_plan_tenants],
    tags=["Plans"],
)
