"""Reads a form with one file. Litestar's own reader would keep any part without a file name in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from litestar import Request
from litestar.datastructures import UploadFile
from multipart import MultipartError, MultipartSegment, PushMultipartParser  # type: ignore[import-untyped]

from saltgate.gateway.errors import invalid
from saltgate.gateway.http.bodies import note_body_was_read

_MOST_PARTS = 16
_MOST_FIELD_BYTES = 1024


@dataclass
class UploadForm:
    fields: dict[str, bytes] = field(default_factory=dict)
    upload: UploadFile | None = None

    def text(self, name: str) -> str | None:
        return self.fields[name].decode(errors="replace") if name in self.fields else None


@asynccontextmanager
async def form_with_file(request: Request[Any, Any, Any], name: str) -> AsyncIterator[UploadForm]:
    """Read the request's form. The part called `name` goes to a temporary file until the block ends."""
    form = UploadForm()
    try:
        await _read(request, name, form)
        note_body_was_read(request.scope)
        yield form
    finally:
        if form.upload:
            await form.upload.close()


async def _read(request: Request[Any, Any, Any], name: str, form: UploadForm) -> None:
    part_name = ""
    async for event in _events(request):
        if isinstance(event, MultipartSegment):
            if (part_name := event.name or "") != name:
                form.fields[part_name] = b""
            elif form.upload or not event.filename:
                raise invalid(
                    name, f"'{name}' must be one file with a name. With curl, write -F {name}=@path."
                )
            else:
                form.upload = UploadFile("application/octet-stream", event.filename)
        elif form.upload and part_name == name:
            await form.upload.write(event)
        else:
            form.fields[part_name] += event
            if len(form.fields[part_name]) > _MOST_FIELD_BYTES:
                message = f"{part_name!r} is over {_MOST_FIELD_BYTES:,} bytes. A file goes in '{name}'."
                raise invalid(part_name, message)


async def _events(request: Request[Any, Any, Any]) -> AsyncIterator[MultipartSegment | bytes]:
    """Yield each part's head, and then its content in pieces."""
    try:
        boundary = request.content_type[1].get("boundary", "")
        with PushMultipartParser(boundary, max_segment_count=_MOST_PARTS) as parser:
            async for chunk in request.stream():
                for event in parser.parse(chunk) if chunk and not parser.closed else ():
                    if event:
                        yield event if isinstance(event, MultipartSegment) else bytes(event)
    except MultipartError as error:
        raise invalid(None, f"The form cannot be read: {error}.") from None
