from typing import NamedTuple

from admin_ui.access import EVERYONE, OPERATORS, OWNERS
from admin_ui.forms.form import Form
from admin_ui.periods import QUICK_RANGES, query_for, quick_range
from admin_ui.views import form_view, view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.accounts.repository import get_tenant, tenants_with_ids
from billing.accounts.schemas import Tenant
from billing.amounts import Amount
from billing.caching.repository import list_leases, tenants_with_leases
from billing.caching.schemas import CacheQuota
from billing.invoices.schemas import CacheSavings
from billing.invoices.usage_lines import cache_savings
from billing.metering.metered import metered_by_tenant
from billing.tokens import Count, Tokens

_USUAL_RANGE = "7d"
_MOST_TENANTS = 100


class TenantCache(NamedTuple):
    tenant: Tenant
    tokens: Tokens
    savings: CacheSavings
    quotas: list[CacheQuota]


@view("/cache", OPERATORS)
async def show_cache(visit: Visit) -> Page:
    range_name = quick_range(visit.query, _USUAL_RANGE)
    async with visit.read() as tx:
        query = query_for({"range": range_name}, tx.now, visit.zone)
        usage, leasing = (
            await metered_by_tenant(tx, *query.span),
            set(await tenants_with_leases(tx)),
        )
        tokens = {
            key: Tokens.total(Count(one.token_class, one.ttl, one.tokens) for one in usage[key])
            for key in {*usage, *leasing}
        }
        largest = sorted(tokens, key=lambda key: (key in leasing, tokens[key].prompt), reverse=True)
        tenants = {tenant.id: tenant for tenant in await tenants_with_ids(tx, largest[:_MOST_TENANTS])}
    net: dict[str, Amount] = {}
    for own in filter(None, usage.values()):
        net[own[0].price.currency] = net.get(own[0].price.currency, Amount()) + cache_savings(own, None).net
    return visit.show(
        "cache.html",
        ranges=QUICK_RANGES,
        range_name=range_name,
        pools=await visit.gateway.pools(),
        tokens=Tokens.total(count for own in tokens.values() for count in own.counts()),
        net=dict(sorted(net.items(), key=lambda item: -item[1])),
        more_tenants=len(largest[_MOST_TENANTS:]),
        rows=[
            TenantCache(
                tenants[key],
                tokens[key],
                cache_savings(usage[key], None),
                await visit.gateway.quotas(tenants[key]) if key in leasing else [],
            )
            for key in largest[:_MOST_TENANTS]
        ],
    )


@view("/tenants/{tenant_id}/cache", EVERYONE)
async def show_tenant_cache(visit: Visit, tenant_id: str) -> Page:
    range_name = quick_range(visit.query, _USUAL_RANGE)
    async with visit.read() as tx:
        tenant, names = await get_tenant(tx, tenant_id), await Names.read(tx, tenant_id)
        page = await list_leases(tx, visit.page_request, tenant_id=tenant.id)
    query = query_for({"range": range_name}, tx.now, visit.zone)
    return visit.show(
        "tenant_cache.html",
        ranges=QUICK_RANGES,
        range_name=range_name,
        tenant=tenant,
        names=names,
        page=page,
        quotas=await visit.gateway.quotas(tenant),
        advice=await visit.gateway.advice(tenant.id, *query.span),
    )


@form_view("/tenants/{tenant_id}/cache/purge", OWNERS)
async def purge_cache(visit: Visit, tenant_id: str) -> Page:
    tenant = await visit.tenant(tenant_id)
    form = Form(
        f"Purge the cache of {tenant.name}",
        submit="Purge cache",
        back=f"/tenants/{tenant.id}/cache",
        section=visit.section_of("cache"),
        intro="All of its leases end without a refund, and all that it had cached is deleted.",
        is_dangerous=True,
    )

    async def act() -> Page:
        await visit.gateway.purge_cache(visit.user.actor, tenant.id)
        return visit.go(form.back, "Cache purged.")

    return await visit.submit(form, act)
