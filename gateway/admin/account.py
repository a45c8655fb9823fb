"""What a key may read about its own tenant. It cannot change it, and so cannot lift its own limits."""

from litestar import Router, get
from msgspec import Struct

from billing.accounts import repository
from billing.accounts.schemas import ApiKey, Billing, Tenant
from billing.amounts import Amount
from billing.ledger.repository import list_entries
from billing.ledger.schemas import LedgerEntry
from billing.metering.spending import month_of, read_monthly_spending
from billing.plans import repository as plans
from billing.plans.reservations import ReservationUse, reservation_uses
from billing.plans.schemas import Plan
from billing.prices.schemas import Price
from billing.promotions import service as promotions
from billing.promotions.schemas import PromotionBalance
from billing.store.transaction import Page, Transaction
from gateway.admin.keys import get_key
from gateway.admin.scope import OwnTenant
from gateway.http.access import TenantRequest
from gateway.http.dependencies import InjectedPage, InjectedServices


class Balance(Struct, frozen=True):
    """`month` is the calendar month in UTC that budgets count in, and the key is the one that asks."""

    balance: Amount
    currency: str
    billing: Billing
    credit_limit: Amount | None
    month: str
    spent_this_month: Amount
    key_spent_this_month: Amount


@get()
async def get_tenant(services: InjectedServices, tenant_scope: OwnTenant) -> Tenant:
    async with services.database.read() as tx:
        return await repository.get_tenant(tx, tenant_scope)


@get("/balance")
async def get_balance(services: InjectedServices, request: TenantRequest, tenant_scope: OwnTenant) -> Balance:
    async with services.database.snapshot() as tx:
        tenant = await repository.get_tenant(tx, tenant_scope)
        spent = [await _spent_this_month(tx, owner_id) for owner_id in (tenant.id, request.auth.key.id)]
    return Balance(
        tenant.balance, tenant.currency, tenant.billing, tenant.credit_limit, month_of(tx.now), *spent
    )


@get("/ledger")
async def list_ledger(
    services: InjectedServices, tenant_scope: OwnTenant, page: InjectedPage
) -> Page[LedgerEntry]:
    async with services.database.read() as tx:
        return await list_entries(tx, tenant_scope, page)


@get("/promotions")
async def list_promotions(services: InjectedServices, tenant_scope: OwnTenant) -> Page[PromotionBalance]:
    async with services.database.snapshot() as tx:
        return Page(await promotions.list_promotions(tx, tenant_scope), None)


@get("/plan")
async def get_plan(services: InjectedServices, tenant_scope: OwnTenant) -> Plan | None:
    async with services.database.read() as tx:
        plan_id = (await repository.get_tenant(tx, tenant_scope)).plan_id
        return await plans.get_plan(tx, plan_id) if plan_id else None


@get("/keys")
async def list_keys(services: InjectedServices, tenant_scope: OwnTenant, page: InjectedPage) -> Page[ApiKey]:
    async with services.database.read() as tx:
        return await repository.list_keys(tx, tenant_scope, page)


@get("/prices")
async def list_prices(
    services: InjectedServices, request: TenantRequest, tenant_scope: OwnTenant
) -> Page[Price]:
    """The price in force for each model that this key can use."""
    return Page(list(services.inference.prices_for(request.auth).values()), None)


@get("/reservations")
async def list_reservations(services: InjectedServices, tenant_scope: OwnTenant) -> Page[ReservationUse]:
    """The use of reserved throughput in this month and the last."""
    async with services.database.snapshot() as tx:
        return Page(await reservation_uses(tx, tenant_scope), None)


async def _spent_this_month(tx: Transaction, owner_id: str) -> Amount:
    spending = await read_monthly_spending(tx, month=month_of(tx.now), owner_id=owner_id)
    return Amount.sum(spending.values())


router = Router(
    "/",
    route_handlers=[
        get_tenant,
        get_balance,
        list_ledger,
        list_reservations,
        list_promotions,
        get_plan,
        list_keys,
        get_key,
        list_prices,
    ],
)
