"""The routes of OpenAI's Files and Batches."""

from collections.abc import AsyncGenerator, AsyncIterator
from datetime import timedelta
from typing import Annotated, Literal

from litestar import Request, Router, delete, get, post
from litestar.datastructures import UploadFile
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from saltgate.billing.content.batches import files, service
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.engine.text.chat import Json
from saltgate.gateway.batches.wire import Expiry, NewBatch, batch_object, file_object, list_object
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.errors import ApiError, invalid, unsupported
from saltgate.gateway.http.access import NEEDS_DATABASE, NOTES_NO_REFUSALS, TenantRequest
from saltgate.gateway.http.capacity import Slot, slot_of
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.downloads import Download
from saltgate.gateway.http.openapi import documented
from saltgate.gateway.http.uploads import form_with_file
from saltgate.gateway.validation import validated

MOST_FILE_BYTES = 200 * 2**20

_MOST_FORM_BYTES = MOST_FILE_BYTES + 2**16
_PART_BYTES = 2**20
_LONGEST_NAME = 255


@post(status_code=200, request_class=Request, request_max_body_size=_MOST_FORM_BYTES)
async def upload_file(services: InjectedServices, request: TenantRequest) -> Json:
    """Stores a batch's input. The body is a form with `file`, and `purpose` set to `batch`."""
    if request.content_type[0] != "multipart/form-data":
        raise invalid("file", "Send the file as multipart/form-data, with the fields 'file' and 'purpose'.")
    if (request.content_length or 0) > _MOST_FORM_BYTES:
        message = f"A file may have {MOST_FILE_BYTES >> 20} MiB."
        raise ApiError(413, "request_too_large", message, param="file")
    tenant_id = request.auth.tenant.id
    async with form_with_file(request, "file") as form:
        if required(form.text("purpose"), "purpose") != "batch":
            raise unsupported("purpose", "A 'purpose' other than 'batch'")
        upload = required(form.upload, "file")
        given = {name: form.text(f"expires_after[{name}]") for name in Expiry.__struct_fields__}
        kept_for = timedelta(seconds=validated(Expiry, given, strict=False, at="expires_after").seconds)
        async with services.database.write() as tx:
            await files.check_room(tx, tenant_id, upload.file.seek(0, 2))
        name = "".join(filter(str.isprintable, upload.filename))[:_LONGEST_NAME]
        parts = _parts(upload, slot_of(request.scope))
        return file_object(await files.store_upload(services.database, tenant_id, name, parts, kept_for))


@get()
async def list_files(
    services: InjectedServices,
    request: TenantRequest,
    purpose: FromQuery[str | None] = None,
    after: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=10_000)] = 10_000,
    order: FromQuery[Literal["asc", "desc"]] = "desc",
) -> Json:
    async with services.database.read() as tx:
        found = await files.list_files(tx, request.auth.tenant.id, purpose, order, after, limit + 1)
    return list_object([file_object(file) for file in found[:limit]], has_more=len(found) > limit)


@get("/{file_id:str}")
async def get_file(services: InjectedServices, request: TenantRequest, file_id: FromPath[str]) -> Json:
    async with services.database.read() as tx:
        return file_object(await files.get_file(tx, request.auth.tenant.id, file_id))


@get("/{file_id:str}/content")
async def get_file_content(
    services: InjectedServices, request: TenantRequest, file_id: FromPath[str]
) -> Download:
    async with services.database.read() as tx:
        file = await files.get_file(tx, request.auth.tenant.id, file_id)
    return Download(_content(services.database, file.id), f"{file.id}.jsonl", "application/octet-stream")


@delete("/{file_id:str}", status_code=200)
async def delete_file(services: InjectedServices, request: TenantRequest, file_id: FromPath[str]) -> Json:
    async with services.database.write() as tx:
        await files.delete_file(tx, request.auth.tenant.id, file_id)
    return {"id": file_id, "object": "file", "deleted": True}


async def _parts(upload: UploadFile, slot: Slot) -> AsyncIterator[bytes]:
    await upload.seek(0)
    while part := await upload.read(_PART_BYTES):
        yield part
        await slot.give_way()


async def _content(database: Database, file_id: str) -> AsyncGenerator[bytes, None]:
    async for part in files.content_of(database, file_id):
        yield part
    yield b""  # a download needs a first part, and the file may be empty


@post(status_code=200, opt=documented(NewBatch))
async def create_batch(services: InjectedServices, request: TenantRequest, data: JSONBody[Json]) -> Json:
    """Creates a batch. Its lines run on spare capacity, under this key."""
    new = NewBatch.parse(data)
    new.omissions.fields_to_pass(())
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
    """Cancels a batch. Lines that have ended are billed and in the output file; the others cost nothing."""
    async with services.database.write() as tx:
        batch = await service.cancel_batch(tx, request.auth.tenant.id, batch_id)
    return batch_object(batch, request.auth.tenant.currency)


router = Router(
    "/",
    route_handlers=[
        Router("/files", route_handlers=[upload_file, list_files, get_file, get_file_content, delete_file]),
        Router("/batches", route_handlers=[create_batch, list_batches, get_batch, cancel_batch]),
    ],
    opt=NEEDS_DATABASE | NOTES_NO_REFUSALS,
)
