from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from billing.batches import service
from billing.ids import is_id
from billing.store.transaction import PageRequest
from engine.text.chat import Json
from gateway.dialects.openai.batches.wire import NewBatch, batch_object, list_object
from gateway.errors import invalid
from gateway.http.access import NEEDS_DATABASE, NOTES_NO_REFUSALS, TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.openapi import documented


@post(status_code=200, opt=documented(NewBatch))
async def create_batch(services: InjectedServices, request: TenantRequest, data: JSONBody[Json]) -> Json:
    """Its lines run on spare capacity, under this key."""
    new = NewBatch.parse(data)
    async with services.database.write() as tx:
        batch = await service.create_batch(
            tx, request.auth, new.input_file_id, new.endpoint, new.metadata, new.output_expires_after.seconds
        )
    return batch_object(batch, request.auth.tenant.currency)


@get()
async def list_batches(
    services: InjectedServices,
    request: TenantRequest,
    after: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=100)] = 20,
) -> Json:
    if after and not is_id(after):
        raise invalid("after", "'after' must be the id of a batch.")
    async with services.database.read() as tx:
        page = await service.list_batches(tx, request.auth.tenant.id, PageRequest(limit, after))
    shown = [batch_object(batch, request.auth.tenant.currency) for batch in page.data]
    return list_object(shown, has_more=page.next_cursor is not None)


@get("/{batch_id:str}")
async def get_batch(services: InjectedServices, request: TenantRequest, batch_id: FromPath[str]) -> Json:
    async with services.database.read() as tx:
        batch = await service.get_batch(tx, request.auth.tenant.id, batch_id)
    return batch_object(batch, request.auth.tenant.currency)


@post("/{batch_id:str}/cancel", status_code=200)
async def cancel_batch(services: InjectedServices, request: TenantRequest, batch_id: FromPath[str]) -> Json:
    """Lines that have ended are billed, and are in the output file. The others cost nothing."""
    async with services.database.write() as tx:
        batch = await service.cancel_batch(tx, request.auth.tenant.id, batch_id)
    return batch_object(batch, request.auth.tenant.currency)


router = Router(
    "/batches",
    route_handlers=[create_batch, list_batches, get_batch, cancel_batch],
    opt=NEEDS_DATABASE | NOTES_NO_REFUSALS,
)
