from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from litestar import Router, delete, get
from litestar.params import FromPath, QueryParameter
from msgspec import Struct

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.cache_advice.misses import MissReport, miss_report
from saltgate.billing.cache_advice.report import AdviceInputs, AdviceReport
from saltgate.billing.caching import repository
from saltgate.billing.caching.repository import purge_cache
from saltgate.billing.caching.schemas import CacheQuota, Lease
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.metering.query import parse_range
from saltgate.engine.messages import TierTokens
from saltgate.gateway.admin.scope import Actor, Db, OneTenant, TenantScope
from saltgate.gateway.admin.usage import KeyId, Model
from saltgate.gateway.errors import missing_parameter
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices
from saltgate.gateway.services import Services

_TIME = "An RFC 3339 time, or a date in UTC."

From = Annotated[str, QueryParameter(name="from", description=f"{_TIME} A week before `to` by default.")]
To = Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")]


class ModelCache(Struct, frozen=True):
    """A model's cache, in tokens. On Ray these are sums over the replicas.

    `leased_tokens` is the room that leases take, with their copies. One prompt can add `free_tokens`.
    """

    model: str
    leased_tokens: int
    pool_tokens: int
    free_tokens: int
    takes_writes: bool
    used: TierTokens
    sizes: TierTokens


@get("/cache/leases")
async def list_leases(db: Db, page: InjectedPage, tenant_scope: TenantScope) -> Page[Lease]:
    """List the leases that have not expired."""
    return await db.read(repository.list_leases, page, tenant_id=tenant_scope)


@get("/cache/advice")
async def get_advice(
    services: InjectedServices, tenant_scope: TenantScope, start: From = "", end: To = ""
) -> AdviceReport:
    if tenant_scope is None:
        raise missing_parameter("tenant_id")
    return await advise(services, tenant_scope, *parse_range(start, end))


@get("/cache/misses")
async def count_misses(
    services: InjectedServices,
    tenant_scope: TenantScope,
    start: From = "",
    end: To = "",
    key_id: KeyId = "",
    model: Model = "",
) -> MissReport:
    """Count a tenant's misses by reason. `GET /requests` with `miss` lists those of one reason."""
    if tenant_scope is None:
        raise missing_parameter("tenant_id")
    span = parse_range(start, end)
    async with services.database.snapshot() as tx:
        return await miss_report(tx, tenant_scope, *span, key_id=key_id or None, model=model or None)


@get("/cache")
async def list_pools(services: InjectedServices) -> Page[ModelCache]:
    return Page(pools_of(services), None)


@get("/tenants/{tenant_id:str}/cache")
async def list_quotas(services: InjectedServices, tenant_id: FromPath[str]) -> Page[CacheQuota]:
    async with services.database.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
    return Page(await quotas_of(services, tenant, services.leasing.retentions), None)


@delete("/tenants/{tenant_id:str}/cache", status_code=200)
async def purge(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Tenant:
    """Ends the tenant's leases without a refund, and puts all that it had cached out of reach."""
    return await purge_tenant(services, actor, tenant_id)


@get("/cache")
async def list_own_quotas(
    services: InjectedServices, request: TenantRequest, tenant_scope: OneTenant
) -> Page[CacheQuota]:
    """The tenant's quota on each model that this key can use, and that sells leases."""
    models = services.models.prices_for(request.auth)
    return Page(await quotas_of(services, request.auth.tenant, models), None)


@delete("/cache", status_code=200)
async def purge_own(services: InjectedServices, actor: Actor, tenant_scope: OneTenant) -> Tenant:
    """Ends the tenant's leases without a refund, and puts all that it had cached out of reach."""
    return await purge_tenant(services, actor, tenant_scope)


async def advise(
    services: Services, tenant_id: str, start: datetime | None, end: datetime | None
) -> AdviceReport:
    async with services.database.snapshot() as tx:
        evidence = await AdviceInputs.gather(tx, tenant_id, start, end)
    return await evidence.advise()


def pools_of(services: Services) -> list[ModelCache]:
    pools = []
    for model, retention in services.leasing.retentions.items():
        use, sizes = retention.occupancy, retention.info.tier_sizes
        room = use.room
        pools.append(ModelCache(model, room.taken, room.size, room.free, use.takes_writes, use.used, sizes))
    return pools


async def quotas_of(services: Services, tenant: Tenant, models: Iterable[str]) -> list[CacheQuota]:
    leasing, quotas = services.leasing, []
    tenant = tenant.with_limits_in_force()
    for model in models:
        if retention := leasing.retentions.get(model):
            leased, room = await leasing.store.leased(model, tenant), leasing.room_for(tenant, retention)
            used, block_size = room.used(leased), retention.info.block_size
            quotas.append(CacheQuota(model, leased.by_tenant_in_model, used, room.quota, block_size))
    return quotas


async def purge_tenant(services: Services, actor: str, tenant_id: str) -> Tenant:
    async with services.change(actor) as tx:
        tenant = await purge_cache(tx, tenant_id)
    await services.leasing.pass_on_purges()
    return tenant


operator_router = Router(
    "/",
    route_handlers=[list_leases, get_advice, count_misses, list_pools, list_quotas, purge],
    tags=["Cache"],
)
account_router = Router(
    "/", route_handlers=[list_leases, get_advice, count_misses, list_own_quotas, purge_own]
)
