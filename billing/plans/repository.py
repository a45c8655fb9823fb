from sqlalchemy import select

from billing.accounts.repository import lock_tenants
from billing.accounts.schemas import Tenant
from billing.accounts.tables import tenants
from billing.ids import is_id, new_id
from billing.metering.rollups import round_down
from billing.plans.schemas import Plan, Subscription
from billing.plans.tables import plans, subscriptions
from billing.store.installation import next_revision
from billing.store.transaction import Page, PageRequest, Transaction


async def get_plan(tx: Transaction, plan_id: str) -> Plan:
    return await tx.get(plans, Plan, plan_id)


async def plan_id_of(tx: Transaction, id_or_name: str) -> str:
    return await tx.id_of(plans, id_or_name)


async def list_plans(tx: Transaction, page: PageRequest) -> Page[Plan]:
    return await tx.page(plans, Plan, page)


async def all_plans(tx: Transaction) -> list[Plan]:
    return await tx.all(plans, Plan)


async def lock_plan(tx: Transaction, plan_id: str | None) -> None:
    """Before any tenant, so that one that joins cannot miss a change of the limits."""
    if plan_id and is_id(plan_id):
        await tx.connection.execute(select(plans.c.id).where(plans.c.id == plan_id).with_for_update())


async def save_plan(tx: Transaction, plan: Plan) -> None:
    await tx.save(plans, plan)
    members = tenants.c.plan_id == plan.id
    await lock_tenants(tx, (await tx.connection.scalars(select(tenants.c.id).where(members))).all())
    copy = tenants.update().where(members).values(plan_limits=plan.limits, revision=await next_revision(tx))
    await tx.connection.execute(copy)


async def subscribe(tx: Transaction, tenant: Tenant) -> None:
    """End the tenant's subscription, and start one to its `plan_id`, as of this quarter of an hour."""
    moment = round_down(tx.now)
    running = subscriptions.c.tenant_id == tenant.id, subscriptions.c.ends_at.is_(None)
    await tx.connection.execute(subscriptions.update().where(*running).values(ends_at=moment))
    if tenant.plan_id:
        await tx.add(
            subscriptions, Subscription(new_id("sub", tx.now), tenant.id, tenant.plan_id, moment, None)
        )


async def subscriptions_of(tx: Transaction, tenant_id: str) -> list[tuple[Subscription, Plan]]:
    """Oldest first."""
    history = await tx.all(subscriptions, Subscription, subscriptions.c.tenant_id == tenant_id)
    return [(one, await get_plan(tx, one.plan_id)) for one in reversed(history)]
