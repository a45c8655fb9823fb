"""All dialects' routes, and which of them an error is told in."""

from collections.abc import Awaitable, Callable
from typing import Any

from litestar import Request, Response, Router

from saltgate.billing.activity.recorder import ActivityRecorder
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.anthropic import errors as anthropic_errors
from saltgate.gateway.dialects.anthropic import routes as anthropic
from saltgate.gateway.dialects.bedrock import errors as bedrock_errors
from saltgate.gateway.dialects.bedrock import routes as bedrock
from saltgate.gateway.dialects.models import routes as models
from saltgate.gateway.dialects.openai import errors as openai_errors
from saltgate.gateway.dialects.openai import routes as openai
from saltgate.gateway.dialects.retrieval import routes as retrieval
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.access import NOTES_REFUSALS, TENANT
from saltgate.gateway.http.errors import reported
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.services import Services

ACCESS = {**TENANT, **NOTES_REFUSALS}

SERVE_BY_PATH: dict[str, Callable[[Services, Origin, Json], Awaitable[ReplyResponse]]] = {
    **openai.SERVE_BY_PATH,
    **retrieval.SERVE_BY_PATH,
}
"""The routes that a batch's lines may go to."""

_NOT_TEXT = "/v1/images/", "/v1/audio/", "/v1/videos"


router = Router(
    "/",
    route_handlers=[openai.router, anthropic.router, bedrock.router, retrieval.router, models.router],
    opt=ACCESS,
)


def error_response(
    tally: ActivityRecorder, request: Request[Any, Any, Any], exception: Exception
) -> Response[object]:
    """The error in the client's dialect, told by path and headers since no route may have matched."""
    path = request.scope["path"]
    if path.startswith(_NOT_TEXT):  # there are no such routes
        message = "Models here make no images, audio or video. To show one an image, send it in a chat."
        exception = ApiError(400, "unsupported_parameter", message)
    error, handler = reported(request, exception), request.scope.get("route_handler")
    if handler and handler.opt.get("notes_refusals") and request.method == "POST" and not error.request_id:
        caller, route = request.scope.get("auth"), request.scope["path_template"]
        tally.note_refusal(caller, route, error.status, error.code, error.param, str(error))
    if path.startswith(bedrock.PREFIX):
        return bedrock_errors.error_response(error)
    if path.startswith(anthropic.PATH) or models.is_from_anthropic_client(request.scope):
        return anthropic_errors.error_response(error)
    return openai_errors.error_response(error)
