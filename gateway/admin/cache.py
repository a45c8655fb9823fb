from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from litestar import Router, delete, get
from litestar.params import FromPath, QueryParameter
from msgspec import Struct

from billing.accounts.repository import get_tenant
from billing.accounts.schemas import Tenant
from billing.caching import repository
from billing.caching.advice import AdviceReport, Evidence
from billing.caching.schemas import CacheQuota, Lease
from billing.caching.service import purge_cache
from billing.metering.query import parse_range
from billing.store.transaction import Page
from engine.messages import TierTokens
from gateway.admin.scope import Actor, OwnTenant, TenantScope
from gateway.errors import missing_parameter
from gateway.http.access import TenantRequest
from gateway.http.dependencies import InjectedPage, InjectedServices
from gateway.services import Services

_TIME = "An RFC 3339 time, or a date in UTC."


class CachePool(Struct, frozen=True):
    """`used` and `sizes` are in tokens, and of this host, or on Ray of the fullest and smallest replica."""

    model: str
    leased_tokens: int
    pool_tokens: int
    takes_writes: bool
    used: TierTokens
    sizes: TierTokens


@get("/cache/leases")
async def list_leases(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> Page[Lease]:
    """Those that have not expired."""
    async with services.database.read() as tx:
        return await repository.list_leases(tx, page, tenant_id=tenant_scope)


@get("/cache/advice")
async def get_advice(
    services: InjectedServices,
    tenant_scope: TenantScope,
    start: Annotated[
        str, QueryParameter(name="from", description=f"{_TIME} A week before `to` by default.")
    ] = "",
    end: Annotated[str, QueryParameter(name="to", description=f"{_TIME} Not included.")] = "",
) -> AdviceReport:
    if tenant_scope is None:
        raise missing_parameter("tenant_id")
    return await advise(services, tenant_scope, *parse_range(start, end))


@get("/cache")
async def list_pools(services: InjectedServices) -> Page[CachePool]:
    return Page(await pools_of(services), None)


@get("/tenants/{tenant_id:str}/cache")
async def list_quotas(services: InjectedServices, tenant_id: FromPath[str]) -> Page[CacheQuota]:
    async with services.database.read() as tx:
        tenant = await get_tenant(tx, tenant_id)
    return Page(await quotas_of(services, tenant, services.leasing.keepers), None)


@delete("/tenants/{tenant_id:str}/cache", status_code=200)
async def purge(services: InjectedServices, actor: Actor, tenant_id: FromPath[str]) -> Tenant:
    """Ends the tenant's leases without a refund, and puts all that it had cached out of reach."""
    return await purge_tenant(services, actor, tenant_id)


@get("/cache")
async def list_own_quotas(
    services: InjectedServices, request: TenantRequest, tenant_scope: OwnTenant
) -> Page[CacheQuota]:
    """For each model that this key can use, and that sells leases."""
    return Page(
        await quotas_of(services, request.auth.tenant, services.inference.prices_for(request.auth)), None
    )


@delete("/cache", status_code=200)
async def purge_own(services: InjectedServices, actor: Actor, tenant_scope: OwnTenant) -> Tenant:
    """Ends the tenant's leases without a refund, and puts all that it had cached out of reach."""
    return await purge_tenant(services, actor, tenant_scope)


async def advise(
    services: Services, tenant_id: str, start: datetime | None, end: datetime | None
) -> AdviceReport:
    async with services.advising:
        async with services.database.snapshot() as tx:
            evidence = await Evidence.gather(tx, tenant_id, start, end)
        return await evidence.advise()


async def pools_of(services: Services) -> list[CachePool]:
    pools = []
    for model, keeper in services.leasing.keepers.items():
        leased, info, occupancy = await services.leasing.leases.leased(model), keeper.info, keeper.occupancy
        pools.append(
            CachePool(
                model,
                leased.in_model,
                info.keepable_tokens,
                occupancy.has_room,
                occupancy.used,
                info.tier_sizes,
            )
        )
    return pools


async def quotas_of(services: Services, tenant: Tenant, models: Iterable[str]) -> list[CacheQuota]:
    leasing, quotas = services.leasing, []
    tenant = tenant.with_limits_in_force()
    for model in models:
        if keeper := leasing.keepers.get(model):
            leased, room = await leasing.leases.leased(model, tenant), leasing.room_for(tenant, keeper)
            quotas.append(
                CacheQuota(
                    model, leased.by_tenant_in_model, room.used(leased), room.quota, keeper.info.block_size
                )
            )
    return quotas


async def purge_tenant(services: Services, actor: str, tenant_id: str) -> Tenant:
    async with services.change(actor) as tx:
        tenant = await purge_cache(tx, tenant_id)
    await services.leasing.pass_on_purges()
    return tenant


operator_router = Router(
    "/", route_handlers=[list_leases, get_advice, list_pools, list_quotas, purge], tags=["Cache"]
)
account_router = Router("/", route_handlers=[list_leases, get_advice, list_own_quotas, purge_own])
