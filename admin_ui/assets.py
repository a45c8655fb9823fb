"""Static files. Each URL has the file's hash in it, so browsers keep it for good."""

import asyncio
import gzip
import hashlib
import mimetypes
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from litestar import Request, Response, get
from litestar.params import FromPath

from saltgate.admin_ui.paths import PREFIX
from saltgate.billing.core.errors import NotFoundError


@cache
def _files() -> dict[str, Path]:
    plotly = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    return {path.name: path for path in (*Path(__file__).with_name("static").iterdir(), plotly)}


@cache
def asset_url(name: str) -> str:
    return f"{PREFIX}/static/{name}?v={hashlib.sha256(_files()[name].read_bytes()).hexdigest()[:12]}"


@cache
def map_style_ids() -> list[str]:
    """Ids that a page must have, or Plotly adds inline styles for maps, which our policy refuses."""
    return re.findall(r'getElementById\("([0-9a-f]{64})"\)', _files()["plotly.min.js"].read_text("utf-8"))


@cache
def _content(name: str, compressed: bool) -> bytes:
    content = _files()[name].read_bytes()
    return gzip.compress(content, 6) if compressed else content


@get("/static/{name:str}")
async def get_asset(request: Request[Any, Any, Any], name: FromPath[str]) -> Response[bytes]:
    if name not in _files():
        raise NotFoundError("There is no such file.")
    compressed = "gzip" in request.headers.get("accept-encoding", "")
    headers = {
        "cache-control": "public, max-age=31536000, immutable",
        "vary": "accept-encoding",
        "x-content-type-options": "nosniff",
    } | ({"content-encoding": "gzip"} if compressed else {})
    content = await asyncio.to_thread(_content, name, compressed)
    return Response(content, headers=headers, media_type=mimetypes.guess_type(name)[0])
