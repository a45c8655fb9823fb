from litestar import Router
from litestar.params import JSONBody

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.openai import organization
from saltgate.gateway.dialects.openai.chat import ChatCall
from saltgate.gateway.dialects.openai.completions import CompletionCall
from saltgate.gateway.dialects.openai.response import respond
from saltgate.gateway.dialects.openai.responses import routes as responses
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.direct import direct_post
from saltgate.gateway.http.origin import origin_of
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.services import Services


@direct_post("/chat/completions", ChatCall)
async def create_chat_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Chat Completions."""
    return await serve_chat(services, origin_of(request), data)


@direct_post("/completions", CompletionCall)
async def create_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Completions. The prompt is text or token ids."""
    return await serve_completion(services, origin_of(request), data)


async def serve_chat(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = await in_thread_if_large(ChatCall.parse, body)
    reply = await services.inference.start(origin, await in_thread_if_large(call.to_request))
    return respond(call, call.choices(), reply)


async def serve_completion(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = CompletionCall.parse(body)
    return respond(call, call, await services.inference.start(origin, call.to_request()))


SERVE_BY_PATH = {
    "/v1/chat/completions": serve_chat,
    "/v1/completions": serve_completion,
    "/v1/responses": responses.serve_response,
}
"""The routes that generate, apart from HTTP, so that a batch's lines go the same way."""

router = Router(
    "/v1",
    route_handlers=[create_chat_completion, create_completion, responses.router, organization.router],
    tags=["OpenAI"],
)
