from typing import NamedTuple

from saltgate.admin_ui.access import EVERYONE, OPERATORS, OWNERS
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.periods import QUICK_RANGES, query_for, quick_range
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById, get_tenant, tenants_with_ids
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.cache_advice.misses import miss_report
from saltgate.billing.caching.repository import list_leases, tenants_with_leases
from saltgate.billing.caching.schemas import CacheQuota
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.schemas import CacheSavings
from saltgate.billing.invoices.usage_lines import cache_savings
from saltgate.billing.metering.metered import metered_by, total_usage
from saltgate.billing.metering.query import parse_time
from saltgate.billing.prices.tokens import Tokens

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
        usage, leasing = await metered_by(tx, "tenant_id", *query.span), set(await tenants_with_leases(tx))
        tokens = {key: total_usage(usage[key]).tokens for key in {*usage, *leasing}}
        largest = sorted(tokens, key=lambda key: (key in leasing, tokens[key].prompt), reverse=True)
        tenants = {tenant.id: tenant for tenant in await tenants_with_ids(tx, largest[:_MOST_TENANTS])}
    net: dict[str, Amount] = {}
    for own in filter(None, usage.values()):
        net[own[0].price.currency] = net.get(own[0].price.currency, Amount()) + cache_savings(own, None).net
    return visit.show(
        "cache.html",
        ranges=QUICK_RANGES,
        range_name=range_name,
        query=query,
        pools=await visit.gateway.pools(),
        tokens=sum(tokens.values(), Tokens()),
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
        tenant, names = await get_tenant(tx, tenant_id), await NamesById.read(tx, tenant_id)
        page = await list_leases(tx, visit.page_request, tenant_id=tenant.id)
        query = query_for({"range": range_name}, tx.now, visit.zone)
        start, end = query.span
        if before := visit.query.get("misses_before"):
            end = max(start, min(end, parse_time(before, visit.zone, "misses_before")))
        misses = await miss_report(tx, tenant.id, start, end)
    return visit.show(
        "tenant_cache.html",
        ranges=QUICK_RANGES,
        range_name=range_name,
        tenant=tenant,
        names=names,
        page=page,
        query=query,
        misses=misses,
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
        intro="All of its leases end without a refund, and all that it had cached is deleted.",
        is_dangerous=True,
    )

    async def act() -> Page:
        await visit.gateway.purge_cache(visit.user.actor, tenant.id)
        return visit.go(form.back, "Cache purged.")

    return await visit.submit(form, act)
