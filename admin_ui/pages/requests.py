from dataclasses import replace
from typing import cast, get_args

from admin_ui.access import EVERYONE
from admin_ui.views import view
from admin_ui.visit import Page, Visit
from billing.accounts.names import Names
from billing.activity.repository import REFUSALS_KEPT_FOR, list_refusals
from billing.errors import NotFoundError
from billing.ids import first_id, is_id
from billing.metering.query import parse_time
from billing.metering.repository import get_record, list_records
from billing.metering.schemas import Status
from billing.prices.repository import get_price
from billing.store.transaction import PageRequest


@view("/requests", EVERYONE)
async def list_requests(visit: Visit) -> Page:
    if wanted := visit.query.get("id", "").strip():
        # Each API shows the id with a prefix of its own.
        if not is_id(request_id := f"req_{wanted.rpartition('_')[2]}"):
            raise NotFoundError(f"There is no request with the id {wanted!r}.")
        return visit.go(f"/requests/{request_id}")
    status = cast(Status | None, visit.chosen("status", get_args(Status)))
    async with visit.read() as tx:
        page = await list_records(tx, _page_request(visit), tenant_id=visit.tenant_filter, status=status)
        return visit.show("requests.html", page=page, names=await Names.read(tx, visit.own_tenant_id))


@view("/requests/{request_id}", EVERYONE)
async def show_request(visit: Visit, request_id: str) -> Page:
    async with visit.read() as tx:
        record = await get_record(tx, request_id, tenant_id=visit.own_tenant_id)
        price, names = await get_price(tx, record.price_id), await Names.read(tx, record.tenant_id)
    return visit.show("request.html", record=record, price=price, names=names)


@view("/refusals", EVERYONE)
async def show_refusals(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_refusals(tx, visit.page_request, tenant_id=visit.tenant_filter)
        names = await Names.read(tx, visit.own_tenant_id)
    return visit.show("refusals.html", page=page, names=names, days=REFUSALS_KEPT_FOR.days)


def _page_request(visit: Visit) -> PageRequest:
    """Ids sort by age, so a moment is a cursor too."""
    page, before = visit.page_request, visit.query.get("before")
    if page.cursor or not before:
        return page
    return replace(
        page,
        cursor=first_id("req", min(parse_time(before, visit.zone, "before"), visit.gateway.database.clock())),
    )
