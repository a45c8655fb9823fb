"""OpenAI's usage and costs, for the tenant that asks."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

import msgspec
from litestar import Router, get

from saltgate.billing.core.amounts import Amount
from saltgate.billing.metering.metered import MeteredUsage, metered_in_buckets, total_usage
from saltgate.billing.metering.rollups import REQUEST_METER
from saltgate.billing.prices.meters import METERS
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.openai.usage_query import CompletionsQuery, CostsQuery, Window, labels_of
from saltgate.gateway.dialects.shared import writes_by_ttl
from saltgate.gateway.http.access import NEEDS_DATABASE, TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.openapi import documented
from saltgate.gateway.services import Services

_Result = Callable[[list[MeteredUsage]], Json]


@get("/usage/completions", opt=documented(CompletionsQuery))
async def get_organization_usage(services: InjectedServices, request: TenantRequest) -> Json:
    """Tokens and requests, in buckets of time."""
    query, aliases = CompletionsQuery.parse(request.query_params.multi_items()), services.models.aliases
    # The alias stays in the filter, as a model may once have been served under that name.
    served = [aliases[name] for name in query.models if name in aliases]
    query = msgspec.structs.replace(query, models=[*query.models, *served])
    window, lines = await _read(services, request, query)
    return await asyncio.to_thread(_page, query, window, lines, request.auth.tenant.id, _usage)


@get("/costs", opt=documented(CostsQuery))
async def get_organization_costs(services: InjectedServices, request: TenantRequest) -> Json:
    """What the tenant's usage cost, by day."""
    query, tenant = CostsQuery.parse(request.query_params.multi_items()), request.auth.tenant

    def costs(lines: list[MeteredUsage]) -> Json:
        # The schema demands a number, so it is one with all its digits.
        value = msgspec.Raw(str(Amount.sum(line.cost for line in lines)).encode())
        quantity, unit = sum(line.quantity for line in lines), METERS[lines[0].meter].unit
        amount = {"value": value, "currency": tenant.currency.lower()}
        counted = {"quantity": quantity, "quantity_unit": unit} if "line_item" in query.group_by else {}
        return {"object": "organization.costs.result", "amount": amount, **counted}

    window, lines = await _read(services, request, query)
    priced = [line for line in lines if line.meter != REQUEST_METER]
    return await asyncio.to_thread(_page, query, window, priced, tenant.id, costs)


async def _read(
    services: Services, request: TenantRequest, query: CompletionsQuery | CostsQuery
) -> tuple[Window, list[MeteredUsage]]:
    async with services.database.read() as tx:
        window = query.window(tx.now)
        lines = await metered_in_buckets(tx, request.auth.tenant.id, window.start, window.end, window.width)
        return window, lines


def _page(
    query: CompletionsQuery | CostsQuery,
    window: Window,
    lines: list[MeteredUsage],
    tenant_id: str,
    result_of: _Result,
) -> Json:
    groups: dict[datetime, dict[tuple[object, ...], list[MeteredUsage]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for line in sorted(lines, key=lambda one: (one.owner_id, one.price.model, one.tier, one.meter, one.ttl)):
        if query.matches(labels := labels_of(line, tenant_id)):
            groups[line.start][tuple(labels[name] for name in query.group_by)].append(line)
    count = (window.end - window.start) // window.width
    starts = [window.start + window.width * number for number in range(count)]
    buckets = [
        {
            "object": "bucket",
            "start_time": int(start.timestamp()),
            "end_time": int((start + window.width).timestamp()),
            "results": [
                result_of(own) | dict(zip(query.group_by, group, strict=True))
                for group, own in groups[start].items()
            ],
        }
        for start in starts
    ]
    next_page = str(int(window.end.timestamp())) if window.has_more else None
    return {"object": "page", "data": buckets, "has_more": window.has_more, "next_page": next_page}


def _usage(lines: list[MeteredUsage]) -> Json:
    tokens = (usage := total_usage(lines)).tokens
    writes = writes_by_ttl(tokens, "30m", "12h")
    return {
        "object": "organization.usage.completions.result",
        "num_model_requests": usage[REQUEST_METER, ""],
        "input_tokens": tokens.prompt,
        "input_uncached_tokens": tokens.uncached,
        "input_cached_tokens": tokens.cache_read,
        "input_cache_write_tokens": sum(writes.values()),
        **{f"input_cache_write_{ttl}_tokens": written for ttl, written in writes.items()},
        "output_tokens": tokens.output,
    }


router = Router(
    "/organization", route_handlers=[get_organization_usage, get_organization_costs], opt=NEEDS_DATABASE
)
