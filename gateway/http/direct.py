"""Routes that generate replies, whose handlers are called without Litestar's handling of arguments."""

from litestar import post
from litestar.handlers import HTTPRouteHandler
from litestar.types import Receive, Scope, Send
from msgspec import Struct

from saltgate.gateway.http.bodies import JsonRequest
from saltgate.gateway.http.openapi import documented


def direct_post(path: str | list[str], body: type[Struct]) -> HTTPRouteHandler:
    """Declare a POST route whose handler parses its own JSON, which `body` documents.

    The handler takes `services`, `request`, `data` and the path's parameters, and returns an ASGI response.
    Litestar's injection and validation would add nothing to that but time.
    """
    # The innermost middleware, which takes the place of Litestar's own call.
    return post(path, status_code=200, opt=documented(body), middleware=[lambda app: _call_handler])


async def _call_handler(scope: Scope, receive: Receive, send: Send) -> None:
    request, services = JsonRequest(scope, receive, send), scope["litestar_app"].state["services"]
    response = await scope["route_handler"].fn(
        services=services, request=request, data=await request.json(), **scope["path_params"]
    )
    await response(scope, receive, send)
