from litestar import Router, post
from litestar.params import JSONBody

from engine.text.chat import Json
from gateway.dialects.openai import generating, organization
from gateway.dialects.openai.batches import files
from gateway.dialects.openai.batches import routes as batches
from gateway.dialects.openai.chat import ChatCall
from gateway.dialects.openai.completions import CompletionCall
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
    return await generating.chat_completion(services, origin_of(request), data)


@post("/completions", status_code=200, opt=documented(CompletionCall))
async def create_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Completions. The prompt is text or token ids."""
    return await generating.completion(services, origin_of(request), data)


router = Router(
    "/v1",
    route_handlers=[
        create_chat_completion,
        create_completion,
        responses.router,
        organization.router,
        files.router,
        batches.router,
    ],
    tags=["OpenAI"],
)
