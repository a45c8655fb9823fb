"""Tries a model out. Its requests are admitted, billed and recorded like any other of the tenant's."""

from typing import cast, get_args

from litestar import Response

from saltgate.admin_ui.access import OWNERS
from saltgate.admin_ui.visit import Answer, Page, Visit, view
from saltgate.billing.accounts.playground_keys import playground_key
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.metering.repository import get_record
from saltgate.billing.prices.offers import ModelKind
from saltgate.billing.prices.repository import whole_book


@view("/playground", OWNERS)
async def show_playground(visit: Visit) -> Page:
    async with visit.read() as tx:
        names, book = await NamesById.read(tx, visit.own_tenant_id), await whole_book(tx)
    tenant, prices = await visit.tenant(visit.tenant_filter) if visit.tenant_filter else None, {}
    if tenant:
        prices = {
            model: price
            for model in visit.models_for(tenant)
            if (price := book.in_force(model, tenant, tx.now))
        }
    asked_for = visit.query.get("model") or ""
    asked_for = visit.gateway.aliases.get(asked_for, asked_for)
    model = asked_for if asked_for in prices else next(iter(prices), None)
    return visit.show(
        "playground.html",
        names=names,
        tenant=tenant,
        models=list(prices),
        price=prices[model] if model else None,
        sells_leases=model in visit.gateway.leasing_models,
        kind=visit.gateway.kinds.get(model or "", "generation"),
        takes_images=model in visit.gateway.image_models,
    )


@view("/tenants/{tenant_id}/chat", OWNERS, "POST")
async def chat(visit: Visit, tenant_id: str) -> Answer:
    name = "Playground" if visit.own_tenant_id else "Operator's playground"
    async with visit.change() as tx:
        key = await playground_key(tx, tenant_id, name)
    kind = cast(ModelKind, visit.chosen("kind", get_args(ModelKind)) or "generation")
    return await visit.gateway.chat(visit.request, key.id, kind)


@view("/playground/turns/{request_id}", OWNERS)
async def show_turn(visit: Visit, request_id: str) -> Page:
    """A part of the page: what one reply cost. It is empty until the request is settled."""
    try:
        async with visit.read() as tx:
            record = (await get_record(tx, request_id, tenant_id=visit.own_tenant_id)).for_tenant()
    except NotFoundError:
        return Response(b"", status_code=204)
    return visit.show("turn.html", record=record)
