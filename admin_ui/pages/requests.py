from typing import get_args

import msgspec

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.record_filters import chosen_records, chosen_span
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById, get_tenant
from saltgate.billing.activity.repository import REFUSALS_KEPT_FOR, list_refusals
from saltgate.billing.activity.status import RunningRequest, TenantRunningRequest
from saltgate.billing.caching.schemas import MissReason
from saltgate.billing.content.transcripts.service import has_transcript
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.metering.repository import (
    list_records,
    list_tenant_records,
)
from saltgate.billing.prices.repository import get_price


@view("/requests", EVERYONE)
async def list_requests(visit: Visit) -> Page:
    if wanted := visit.query.get("id", "").strip():
        # Each API shows the id with a prefix of its own.
        if not is_id(request_id := f"req_{wanted.rpartition('_')[2]}"):
            raise NotFoundError(f"There is no request with the id {wanted!r}.")
        return visit.go(f"/requests/{request_id}")
    span, records, own = chosen_span(visit), chosen_records(visit), visit.own_tenant_id
    async with visit.read() as tx:
        page = await (
            list_tenant_records(tx, visit.page_request, own, span, records)
            if own
            else list_records(tx, visit.page_request, visit.tenant_filter, span, records)
        )
        names = await NamesById.read(tx, own)
        keys = (await NamesById.read(tx, visit.tenant_filter)).keys if visit.tenant_filter else {}
        models = visit.models_for(await get_tenant(tx, own)) if own else visit.gateway.models
    return visit.show(
        "requests.html",
        page=page,
        names=names,
        span=span,
        chosen=msgspec.to_builtins(records),
        models=models,
        keys=keys,
        reasons=get_args(MissReason),
    )


@view("/running", EVERYONE)
async def list_running_requests(visit: Visit) -> Page:
    page = await visit.gateway.running_requests(visit.page_request, visit.tenant_filter)
    async with visit.read() as tx:
        names = await NamesById.read(tx, visit.own_tenant_id)
    return visit.show("running.html", page=page.for_tenant() if visit.own_tenant_id else page, names=names)


@view("/requests/{request_id}", EVERYONE)
async def show_request(visit: Visit, request_id: str) -> Page:
    found = await visit.gateway.find_request(request_id, visit.own_tenant_id)
    record = found.for_tenant() if visit.own_tenant_id else found
    async with visit.read() as tx:
        names = await NamesById.read(tx, record.tenant_id)
        if isinstance(record, RunningRequest | TenantRunningRequest):
            return visit.show("running_request.html", request=record, names=names)
        return visit.show(
            "request.html",
            record=record,
            sampling=msgspec.to_builtins(record.sampling or None),
            price=await get_price(tx, record.price_id),
            names=names,
            has_transcript=await has_transcript(tx, record.id, await get_tenant(tx, record.tenant_id)),
        )


@view("/refusals", EVERYONE)
async def show_refusals(visit: Visit) -> Page:
    span, code = chosen_span(visit), visit.query.get("code") or None
    async with visit.read() as tx:
        page = await list_refusals(
            tx, visit.page_request, tenant_id=visit.tenant_filter, span=span, code=code
        )
        names = await NamesById.read(tx, visit.own_tenant_id)
    return visit.show(
        "refusals.html", page=page, names=names, span=span, code=code, days=REFUSALS_KEPT_FOR.days
    )
