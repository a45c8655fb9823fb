"""All dialects' routes, and which of them an error is told in."""

from typing import Any

from litestar import Request, Response, Router

from billing.activity.tally import Tally
from gateway.dialects import models
from gateway.dialects.anthropic import errors as anthropic_errors
from gateway.dialects.anthropic import routes as anthropic
from gateway.dialects.bedrock import errors as bedrock_errors
from gateway.dialects.bedrock import routes as bedrock
from gateway.dialects.openai import errors as openai_errors
from gateway.dialects.openai import routes as openai
from gateway.errors import ApiError
from gateway.http.access import NOTES_REFUSALS, TENANT
from gateway.http.capacity import Capacity
from gateway.http.errors import reported

_NOT_TEXT = "/v1/images/", "/v1/audio/", "/v1/videos"


def router(max_requests: int) -> Router:
    routers = [openai.router, anthropic.router, bedrock.router, models.router]
    return Router(
        "/", route_handlers=routers, opt={**TENANT, **NOTES_REFUSALS}, middleware=[Capacity(max_requests)]
    )


def error_response(tally: Tally, request: Request[Any, Any, Any], exception: Exception) -> Response[object]:
    """By the path and the headers, because a request may have matched no route."""
    path = request.scope["path"]
    if path.startswith(_NOT_TEXT):  # there are no such routes
        exception = ApiError(
            400, "unsupported_parameter", "Models here take text: no images, audio or video."
        )
    error, handler = reported(request, exception), request.scope.get("route_handler")
    if handler and handler.opt.get("notes_refusals") and request.method == "POST" and not error.request_id:
        caller, route = request.scope.get("auth"), request.scope["path_template"]
        tally.note_refusal(caller, route, error.status, error.code, error.param, str(error))
    if path.startswith(bedrock.PREFIX):
        return bedrock_errors.error_response(error)
    if path.startswith(anthropic.PATH) or models.is_from_anthropic_client(request.scope):
        return anthropic_errors.error_response(error)
    return openai_errors.error_response(error)
