from collections.abc import AsyncGenerator, AsyncIterator
from datetime import timedelta
from typing import Annotated, Literal

from litestar import Request, Router, delete, get, post
from litestar.datastructures import UploadFile
from litestar.params import FromPath, FromQuery, QueryParameter

from billing.batches import files
from billing.store.database import Database
from engine.text.chat import Json
from gateway.dialects.fields import required
from gateway.dialects.openai.batches.wire import Expiry, file_object, list_object
from gateway.errors import ApiError, invalid, unsupported
from gateway.http.access import NEEDS_DATABASE, NOTES_NO_REFUSALS, TenantRequest
from gateway.http.bodies import note_body_was_read
from gateway.http.dependencies import InjectedServices
from gateway.http.downloads import Download
from gateway.validation import validated

MOST_FILE_BYTES = 200 * 2**20

_MOST_FORM_BYTES = MOST_FILE_BYTES + 2**16
_PART_BYTES = 2**20
_LONGEST_NAME = 255


@post(status_code=200, request_class=Request, request_max_body_size=_MOST_FORM_BYTES)
async def upload_file(services: InjectedServices, request: TenantRequest) -> Json:
    """A form with `file`, and `purpose` set to `batch`."""
    if request.content_type[0] != "multipart/form-data":
        raise invalid("file", "Send the file as multipart/form-data, with the fields 'file' and 'purpose'.")
    if (request.content_length or 0) > _MOST_FORM_BYTES:
        raise ApiError(
            413, "request_too_large", f"A file may have {MOST_FILE_BYTES >> 20} MiB.", param="file"
        )
    form, tenant_id = await request.form(), request.auth.tenant.id
    note_body_was_read(request.scope)
    try:
        if required(form.get("purpose"), "purpose") != "batch":
            raise unsupported("purpose", "A 'purpose' other than 'batch'")
        if not isinstance(upload := required(form.get("file"), "file"), UploadFile):
            raise invalid("file", "'file' must be a file with a name. With curl, write -F file=@name.jsonl.")
        given = {name: form.get(f"expires_after[{name}]") for name in Expiry.__struct_fields__}
        kept_for = timedelta(seconds=validated(Expiry, given, strict=False, at="expires_after").seconds)
        async with services.database.write() as tx:
            await files.check_room(tx, tenant_id, upload.file.seek(0, 2))
        name = "".join(filter(str.isprintable, upload.filename))[:_LONGEST_NAME]
        return file_object(
            await files.store_upload(services.database, tenant_id, name, _parts(upload), kept_for)
        )
    finally:
        await form.close()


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


async def _parts(upload: UploadFile) -> AsyncIterator[bytes]:
    await upload.seek(0)
    while part := await upload.read(_PART_BYTES):
        yield part


async def _content(database: Database, file_id: str) -> AsyncGenerator[bytes, None]:
    async for part in files.content_of(database, file_id):
        yield part
    yield b""  # a download needs a first part, and the file may be empty


router = Router(
    "/files",
    route_handlers=[upload_file, list_files, get_file, get_file_content, delete_file],
    opt=NEEDS_DATABASE | NOTES_NO_REFUSALS,
)
