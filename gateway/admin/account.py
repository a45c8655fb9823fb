"""What a key may read about its own tenant. It cannot change it, and so cannot lift its own limits."""

from datetime import datetime

from litestar import Router, get
from msgspec import Struct

from saltgate.billing.accounts import plans, repository
from saltgate.billing.accounts.plans import Plan
from saltgate.billing.accounts.schemas import Billing, ListedKey, Tenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.invoices import promotions
from saltgate.billing.invoices.owed import AmountOwed, amount_owed
from saltgate.billing.invoices.promotions import PromotionBalance
from saltgate.billing.invoices.reservations import ReservationUse, reservation_uses
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import list_entries
from saltgate.billing.metering.budgets import BudgetUse, budget_uses
from saltgate.billing.metering.spending import spent_in
from saltgate.billing.prices.schemas import Price
from saltgate.gateway.admin import managed_keys
from saltgate.gateway.admin.contracts import get_contract
from saltgate.gateway.admin.keys import get_key
from saltgate.gateway.admin.scope import Db, OneTenant
from saltgate.gateway.http.access import OPEN_WHEN_OVERDUE, TenantRequest
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


@get()
async def get_tenant(db: Db, tenant_scope: OneTenant) -> Tenant:
    return await db.read(repository.get_tenant, tenant_scope)


@get("/ledger")
async def list_ledger(db: Db, tenant_scope: OneTenant, page: InjectedPage) -> Page[LedgerEntry]:
    return await db.read(list_entries, tenant_scope, page)


@get("/promotions")
async def list_promotions(services: InjectedServices, tenant_scope: OneTenant) -> Page[PromotionBalance]:
    async with services.database.snapshot() as tx:
        return Page(await promotions.list_promotions(tx, tenant_scope), None)


@get("/reservations")
async def list_reservations(services: InjectedServices, tenant_scope: OneTenant) -> Page[ReservationUse]:
    """The use of reserved throughput in this month and the last."""
    async with services.database.snapshot() as tx:
        return Page(await reservation_uses(tx, tenant_scope), None)


@get("/owed", opt=OPEN_WHEN_OVERDUE)
async def get_amount_owed(services: InjectedServices, tenant_scope: OneTenant) -> AmountOwed:
    """What the tenant owes, and how its balance, unpaid invoices and next invoice add up to that."""
    async with services.database.snapshot() as tx:
        return await amount_owed(tx, tenant_scope)


# What the operator may read about one tenant too.
tenant_views = Router(
    "/",
    route_handlers=[
        get_tenant,
        get_amount_owed,
        list_ledger,
        list_promotions,
        list_reservations,
        get_contract,
    ],
)


class Balance(Struct, frozen=True):
    """A tenant's money. `left_to_spend` is what requests may still cost before tax; null is no limit.

    `month` is the one that budgets and invoices count in, and the key is the one that asks. `budgets` are all
    those of the tenant and of that key.
    """

    balance: Amount
    left_to_spend: Amount | None
    currency: str
    billing: Billing
    credit_limit: Amount | None
    month: str
    month_ends_at: datetime
    spent_this_month: Amount
    key_spent_this_month: Amount
    budgets: list[BudgetUse]


@get("/balance")
async def get_balance(services: InjectedServices, request: TenantRequest, tenant_scope: OneTenant) -> Balance:
    async with services.database.snapshot() as tx:
        tenant = await repository.get_tenant(tx, tenant_scope)
        month = (await get_calendar(tx)).month_of(tx.now)
        return Balance(
            balance=tenant.balance,
            left_to_spend=tenant.left_to_spend,
            currency=tenant.currency,
            billing=tenant.billing,
            credit_limit=tenant.credit_limit,
            month=month.name,
            month_ends_at=month.end,
            spent_this_month=await spent_in(tx, month.name, tenant.id),
            key_spent_this_month=await spent_in(tx, month.name, request.auth.key.id),
            budgets=await budget_uses(tx, tenant, request.auth.key),
        )


@get("/plan")
async def get_plan(services: InjectedServices, tenant_scope: OneTenant) -> Plan | None:
    async with services.database.read() as tx:
        plan_id = (await repository.get_tenant(tx, tenant_scope)).plan_id
        return await plans.get_plan(tx, plan_id) if plan_id else None


@get("/keys")
async def list_keys(db: Db, tenant_scope: OneTenant, page: InjectedPage) -> Page[ListedKey]:
    return await db.read(repository.list_keys, tenant_scope, page)


@get("/prices")
async def list_prices(
    services: InjectedServices, request: TenantRequest, tenant_scope: OneTenant
) -> Page[Price]:
    """The price in force for each model that this key can use."""
    return Page(list(services.models.prices_for(request.auth).values()), None)


router = Router(
    "/",
    route_handlers=[
        tenant_views,
        get_balance,
        get_plan,
        list_keys,
        get_key,
        managed_keys.router,
        list_prices,
    ],
)
