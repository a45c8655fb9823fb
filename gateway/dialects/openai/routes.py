from litestar import Router, post
from litestar.params import JSONBody

from engine.text.chat import Json
from gateway.dialects.openai import organization
from gateway.dialects.openai.chat import ChatCall
from gateway.dialects.openai.chat_choices import ChatChoices
from gateway.dialects.openai.completions import CompletionCall
from gateway.dialects.openai.response import respond
from gateway.dialects.openai.responses import routes as responses
from gateway.http.access import TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.openapi import documented
from gateway.http.origin import origin_of
from gateway.http.replies import ReplyResponse


@post("/chat/completions", status_code=200, opt=documented(ChatCall))
async def create_chat_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Chat Completions."""
    call = ChatCall.parse(data)
    reply = await services.inference.start(origin_of(request), call.to_request())
    return respond(call, ChatChoices(logprobs=call.logprobs), reply)


@post("/completions", status_code=200, opt=documented(CompletionCall))
async def create_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Completions. The prompt is text or token ids."""
    call = CompletionCall.parse(data)
    return respond(call, call, await services.inference.start(origin_of(request), call.to_request()))


router = Router(
    "/v1",
    route_handlers=[create_chat_completion, create_completion, responses.router, organization.router],
    tags=["OpenAI"],
)
