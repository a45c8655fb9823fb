from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

import msgspec
from litestar import Router, post
from litestar.params import FromPath, JSONBody

from engine.text.chat import Json
from gateway.dialects.anthropic.call import MessagesCall, MessagesPrompt
from gateway.dialects.bedrock import event_stream, invoke
from gateway.dialects.bedrock.answer import converse_events, whole_answer
from gateway.dialects.bedrock.call import ConverseCall, CountCall, InvokeInput
from gateway.dialects.bedrock.errors import headers_for
from gateway.dialects.fields import embedded_object
from gateway.dialects.shared import JSON, ending_in_error
from gateway.errors import unsupported
from gateway.http.access import TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.headers import header
from gateway.http.openapi import documented
from gateway.http.origin import origin_of
from gateway.http.replies import ReplyResponse
from gateway.inference.reply import Reply
from gateway.services import Services

PREFIX = "/model/"

_TIER_HEADER = "x-amzn-bedrock-service-tier"
_NEUTRAL_HEADERS = {
    "X-Amzn-Bedrock-GuardrailIdentifier": "",
    "X-Amzn-Bedrock-PerformanceConfig-Latency": "standard",
}


def with_model_in_one_segment(path: str) -> str:
    """A model's id may have slashes, which the server has decoded before the router sees them."""
    model, _, operation = path.removeprefix(PREFIX).rstrip("/").rpartition("/")
    return f"{PREFIX}{quote(model, safe='')}/{operation}"


@post("/converse", status_code=200, opt=documented(ConverseCall))
async def converse(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _converse(services, request, unquote(model), data)

    async def whole() -> bytes:
        return msgspec.json.encode(await whole_answer(call, reply))

    return ReplyResponse(reply, whole(), JSON, headers_for(reply.id))


@post("/converse-stream", status_code=200, opt=documented(ConverseCall))
async def converse_stream(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _converse(services, request, unquote(model), data)
    return _streamed(reply, converse_events(call, reply))


@post("/invoke", status_code=200, opt=documented(MessagesCall))
async def invoke_model(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    """The body is that of Anthropic's Messages. The path decides `model` and `stream`."""
    call, reply = await _invoke(services, request, data | {"model": unquote(model), "stream": False})
    headers = headers_for(reply.id) | {_TIER_HEADER: reply.tier}
    return ReplyResponse(reply, invoke.whole_body(call, reply, headers), JSON, headers)


@post("/invoke-with-response-stream", status_code=200, opt=documented(MessagesCall))
async def invoke_model_with_response_stream(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _invoke(services, request, data | {"model": unquote(model), "stream": True})
    return _streamed(reply, invoke.chunk_events(call, reply))


@post("/count-tokens", status_code=200, opt=documented(CountCall))
async def count_tokens(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> Json:
    given = CountCall.parse(data).input
    given.member("input")
    if isinstance(given.invoke_model, InvokeInput):
        body = embedded_object(given.invoke_model.body, "input.invokeModel.body")
        conversation = MessagesPrompt.parse(body | {"model": model}).conversation()
    else:
        assert isinstance(given.converse, ConverseCall)
        conversation = given.converse.conversation()
    return {"inputTokens": await services.inference.count_tokens(request.auth, unquote(model), conversation)}


async def _converse(
    services: Services, request: TenantRequest, model: str, body: Json
) -> tuple[ConverseCall, Reply]:
    call = ConverseCall.parse(body)
    return call, await services.inference.start(
        origin_of(request), call.to_request("/model/{id}/converse", model)
    )


async def _invoke(services: Services, request: TenantRequest, body: Json) -> tuple[MessagesCall, Reply]:
    for name, neutral in _NEUTRAL_HEADERS.items():
        if header(request.scope, name.lower().encode()) not in (None, neutral):
            raise unsupported(name, f"The header {name}")
    tier = header(request.scope, _TIER_HEADER.encode())
    call = MessagesCall.parse(body | {"service_tier": tier} if tier else body)
    return call, await services.inference.start(origin_of(request), call.to_request("/model/{id}/invoke"))


def _streamed(reply: Reply, events: AsyncIterator[tuple[str, Json]]) -> ReplyResponse:
    frames = ending_in_error(events, event_stream.event_frame, event_stream.exception_frame)
    headers = headers_for(reply.id) | {"x-amzn-bedrock-content-type": JSON, _TIER_HEADER: reply.tier}
    return ReplyResponse(reply, frames, event_stream.MEDIA_TYPE, headers)


router = Router(
    PREFIX + "{model:str}",
    route_handlers=[converse, converse_stream, invoke_model, invoke_model_with_response_stream, count_tokens],
    tags=["Bedrock"],
)
