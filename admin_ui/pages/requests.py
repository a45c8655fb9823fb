from dataclasses import replace
from typing import cast, get_args

import msgspec

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.accounts.repository import NamesById, get_tenant
from saltgate.billing.activity.repository import REFUSALS_KEPT_FOR, list_refusals
from saltgate.billing.content.transcripts.service import has_transcript
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import first_id, is_id
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering.query import parse_time
from saltgate.billing.metering.repository import (
    get_record,
    get_tenant_record,
    list_records,
    list_tenant_records,
)
from saltgate.billing.metering.schemas import RecordStatus
from saltgate.billing.prices.repository import get_price


@view("/requests", EVERYONE)
async def list_requests(visit: Visit) -> Page:
    if wanted := visit.query.get("id", "").strip():
        # Each API shows the id with a prefix of its own.
        if not is_id(request_id := f"req_{wanted.rpartition('_')[2]}"):
            raise NotFoundError(f"There is no request with the id {wanted!r}.")
        return visit.go(f"/requests/{request_id}")
    status = cast(RecordStatus | None, visit.chosen("status", get_args(RecordStatus)))
    wanted_page, member = _page_request(visit), visit.query.get("member", "").strip() or None
    async with visit.read() as tx:
        page = await (
            list_tenant_records(tx, wanted_page, own, status=status)
            if (own := visit.own_tenant_id)
            else list_records(tx, wanted_page, tenant_id=visit.tenant_filter, status=status, member=member)
        )
        return visit.show("requests.html", page=page, names=await NamesById.read(tx, own))


@view("/requests/{request_id}", EVERYONE)
async def show_request(visit: Visit, request_id: str) -> Page:
    async with visit.read() as tx:
        own = visit.own_tenant_id
        record = await (get_tenant_record(tx, request_id, own) if own else get_record(tx, request_id))
        return visit.show(
            "request.html",
            record=record,
            sampling=msgspec.to_builtins(record.sampling or None),
            price=await get_price(tx, record.price_id),
            names=await NamesById.read(tx, record.tenant_id),
            has_transcript=await has_transcript(tx, record.id, await get_tenant(tx, record.tenant_id)),
        )


@view("/refusals", EVERYONE)
async def show_refusals(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_refusals(tx, visit.page_request, tenant_id=visit.tenant_filter)
        names = await NamesById.read(tx, visit.own_tenant_id)
    return visit.show("refusals.html", page=page, names=names, days=REFUSALS_KEPT_FOR.days)


def _page_request(visit: Visit) -> PageRequest:
    """The page to show. Ids sort by age, so the time in `before` makes a cursor too."""
    page, before = visit.page_request, visit.query.get("before")
    if page.cursor or not before:
        return page
    moment = min(parse_time(before, visit.zone, "before"), visit.gateway.database.clock())
    return replace(page, cursor=first_id("req", moment))
