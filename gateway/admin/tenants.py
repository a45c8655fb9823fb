from litestar import Router, get, patch, post
from litestar.params import FromPath, JSONBody

from billing.accounts import repository, tenants
from billing.accounts.schemas import NewTenant, Tenant, TenantChange
from billing.erasure import service as erasure
from billing.erasure.service import Erasure
from billing.invoices.settling import credit_tenant
from billing.ledger.repository import list_entries
from billing.ledger.schemas import LedgerEntry, NewCredit
from billing.plans.reservations import ReservationUse, reservation_uses
from billing.promotions import service as promotions
from billing.promotions.schemas import NewPromotion, Promotion, PromotionBalance
from billing.store.transaction import Page
from gateway.admin.scope import Actor
from gateway.http.dependencies import InjectedPage, InjectedServices


@post("/tenants")
async def create_tenant(services: InjectedServices, actor: Actor, data: JSONBody[NewTenant]) -> Tenant:
    async with services.change(actor) as tx:
        return await tenants.create_tenant(tx, data)


@get("/tenants")
async def list_tenants(services: InjectedServices, page: InjectedPage) -> Page[Tenant]:
    async with services.database.read() as tx:
        return await repository.list_tenants(tx, page)


@get("/tenants/{tenant_id:str}")
async def get_tenant(services: InjectedServices, tenant_id: FromPath[str]) -> Tenant:
    async with services.database.read() as tx:
        return await repository.get_tenant(tx, tenant_id)


@patch("/tenants/{tenant_id:str}")
async def update_tenant(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[TenantChange]
) -> Tenant:
    async with services.change(actor) as tx:
        return await tenants.update_tenant(tx, tenant_id, data)


@post("/tenants/{tenant_id:str}/suspend", status_code=200)
async def suspend_tenant(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Tenant:
    """Its keys are refused until it is resumed. Requests that are running finish."""
    async with services.change(actor) as tx:
        return await tenants.set_suspended(tx, tenant_id, suspended=True)


@post("/tenants/{tenant_id:str}/resume", status_code=200)
async def resume_tenant(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Tenant:
    async with services.change(actor) as tx:
        return await tenants.set_suspended(tx, tenant_id, suspended=False)


@post("/tenants/{tenant_id:str}/erase", status_code=200)
async def erase_tenant(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Erasure:
    """Purges its cache, and deletes its stored responses, files, batches and receipts. Its books stay."""
    erased = await erasure.erase_tenant(services.database, tenant_id, actor)
    await services.catalog.refresh()
    await services.leasing.pass_on_purges()
    return erased


@post("/tenants/{tenant_id:str}/credits")
async def add_credit(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewCredit]
) -> LedgerEntry:
    """Sending the same `reference` again returns the first entry, and adds nothing."""
    async with services.change(actor) as tx:
        return await credit_tenant(tx, tenant_id, data)


@post("/tenants/{tenant_id:str}/promotions")
async def add_promotion(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewPromotion]
) -> Promotion:
    """Credit that pays for usage before any other does, until it expires."""
    async with services.change(actor) as tx:
        return await promotions.add_promotion(tx, tenant_id, data)


@get("/tenants/{tenant_id:str}/promotions")
async def list_promotions(services: InjectedServices, tenant_id: FromPath[str]) -> Page[PromotionBalance]:
    async with services.database.snapshot() as tx:
        return Page(await promotions.list_promotions(tx, tenant_id), None)


@get("/tenants/{tenant_id:str}/ledger")
async def list_ledger(
    services: InjectedServices, tenant_id: FromPath[str], page: InjectedPage
) -> Page[LedgerEntry]:
    async with services.database.read() as tx:
        return await list_entries(tx, tenant_id, page)


@get("/tenants/{tenant_id:str}/reservations")
async def list_reservations(services: InjectedServices, tenant_id: FromPath[str]) -> Page[ReservationUse]:
    """The use of reserved throughput in this month and the last."""
    async with services.database.snapshot() as tx:
        return Page(await reservation_uses(tx, tenant_id), None)


router = Router(
    "/",
    route_handlers=[
        create_tenant,
        list_tenants,
        get_tenant,
        update_tenant,
        suspend_tenant,
        resume_tenant,
        erase_tenant,
        add_credit,
        add_promotion,
        list_promotions,
        list_ledger,
        list_reservations,
    ],
    tags=["Tenants"],
)
