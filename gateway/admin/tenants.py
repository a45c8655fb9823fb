from litestar import Router, get, patch, post
from litestar.params import FromPath, FromQuery, JSONBody
from msgspec import UNSET

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.schemas import NewTenant, Tenant, TenantChange
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.operations import erasure, tenants
from saltgate.billing.operations.erasure import Erasure
from saltgate.gateway.admin.account import tenant_views
from saltgate.gateway.admin.scope import PATH_SCOPE, Actor, Db, Warnings
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


class SavedTenant(Tenant, frozen=True):
    """A tenant, with `warnings` if its name is another's or its currency has no price."""

    warnings: Warnings = UNSET


@post("/tenants")
async def create_tenant(services: InjectedServices, db: Db, data: JSONBody[NewTenant]) -> SavedTenant:
    if services.billing_jobs.takes_payments:
        await services.billing_jobs.payments.check_customer(data.stripe_customer_id)
    return await db.change_with_warnings(SavedTenant, tenants.create_tenant, data)


@get("/tenants")
async def list_tenants(db: Db, page: InjectedPage, external_id: FromQuery[str | None] = None) -> Page[Tenant]:
    return await db.read(repository.list_tenants, page, external_id=external_id)


@patch("/tenants/{tenant_id:str}")
async def update_tenant(
    services: InjectedServices, db: Db, tenant_id: FromPath[str], data: JSONBody[TenantChange]
) -> SavedTenant:
    if services.billing_jobs.takes_payments:
        await services.billing_jobs.payments.check_customer(data.stripe_customer_id or None)
    return await db.change_with_warnings(SavedTenant, tenants.update_tenant, tenant_id, data)


@post("/tenants/{tenant_id:str}/suspend", status_code=200)
async def suspend_tenant(db: Db, tenant_id: FromPath[str]) -> Tenant:
    """Refuse the tenant's keys until it is resumed. Requests that are running finish."""
    return await db.change(set_suspended, tenant_id, suspended=True)


@post("/tenants/{tenant_id:str}/resume", status_code=200)
async def resume_tenant(db: Db, tenant_id: FromPath[str]) -> Tenant:
    return await db.change(set_suspended, tenant_id, suspended=False)


@post("/tenants/{tenant_id:str}/erase", status_code=200)
async def erase_tenant(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Erasure:
    """Delete the tenant's cache, transcripts, stored responses, files, batches and receipts. Bills stay."""
    erased = await erasure.erase_tenant(services.database, tenant_id, actor)
    await services.catalog.refresh()
    await services.leasing.pass_on_purges()
    return erased


router = Router(
    "/",
    route_handlers=[
        create_tenant,
        list_tenants,
        update_tenant,
        suspend_tenant,
        resume_tenant,
        erase_tenant,
        Router("/tenants/{tenant_id:str}", route_handlers=[tenant_views], dependencies=PATH_SCOPE),
    ],
    tags=["Tenants"],
)
