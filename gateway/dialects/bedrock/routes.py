from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

from litestar import Router, post
from litestar.params import FromPath, JSONBody

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.anthropic.call import MessagesCall, MessagesPrompt
from saltgate.gateway.dialects.bedrock import event_stream
from saltgate.gateway.dialects.bedrock.answer import chunk_events, converse_events, whole_answer, whole_body
from saltgate.gateway.dialects.bedrock.call import ConverseCall, CountCall, InvokeInput
from saltgate.gateway.dialects.bedrock.errors import headers_for
from saltgate.gateway.dialects.fields import embedded_object, required
from saltgate.gateway.dialects.shared import JSON, ending_in_error, saltgate_note
from saltgate.gateway.errors import unsupported
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.direct import direct_post
from saltgate.gateway.http.headers import header
from saltgate.gateway.http.openapi import documented
from saltgate.gateway.http.origin import origin_of
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.reply import Reply
from saltgate.gateway.prompts import CacheOptions, Conversation
from saltgate.gateway.services import Services

PREFIX = "/model/"

_TIER_HEADER = "x-amzn-bedrock-service-tier"
_HEADER_FIELDS = ("anthropic_version", "anthropic_beta")
_NEUTRAL_HEADERS = {
    "X-Amzn-Bedrock-GuardrailIdentifier": "",
    "X-Amzn-Bedrock-PerformanceConfig-Latency": "standard",
}


def with_model_in_one_segment(path: str) -> str:
    """Quotes the slashes in a model's id again, which the server decodes before routing."""
    model, _, operation = path.removeprefix(PREFIX).rstrip("/").rpartition("/")
    return f"{PREFIX}{quote(model, safe='')}/{operation}"


@direct_post("/converse", ConverseCall)
async def converse(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _converse(services, request, unquote(model), data)
    return ReplyResponse(reply, whole_answer(call, reply), JSON, headers_for(reply.id))


@direct_post("/converse-stream", ConverseCall)
async def converse_stream(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _converse(services, request, unquote(model), data)
    return _streamed(reply, converse_events(call, reply))


@direct_post("/invoke", MessagesCall)
async def invoke_model(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    """The body is that of Anthropic's Messages. The path decides `model` and `stream`."""
    call, reply = await _invoke(services, request, _as_messages(data, model=unquote(model), stream=False))
    headers = headers_for(reply.id) | {_TIER_HEADER: reply.tier}
    return ReplyResponse(reply, whole_body(call, reply, headers), JSON, headers)


@direct_post("/invoke-with-response-stream", MessagesCall)
async def invoke_model_with_response_stream(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> ReplyResponse:
    call, reply = await _invoke(services, request, _as_messages(data, model=unquote(model), stream=True))
    return _streamed(reply, chunk_events(call, reply))


@post("/count-tokens", status_code=200, opt=documented(CountCall))
async def count_tokens(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], data: JSONBody[Json]
) -> Json:
    call = CountCall.parse(data)
    conversation, caching = await in_thread_if_large(_counted, call, model)
    tokens = await services.models.count_tokens(
        request.auth, unquote(model), conversation, caching, call.omissions
    )
    return {"inputTokens": tokens} | saltgate_note(call.omissions)


def _counted(call: CountCall, model: str) -> tuple[Conversation, CacheOptions]:
    call.input.member("input")
    if isinstance(call.input.invoke_model, InvokeInput):
        body = embedded_object(call.input.invoke_model.body, "input.invokeModel.body")
        prompt = MessagesPrompt.parse(_as_messages(body, model=model), omissions=call.omissions)
        return prompt.conversation(), prompt.salted()
    body = required(call.input.converse or None, "input.converse")
    converse = ConverseCall.parse(body, "input.converse", call.omissions)
    return converse.conversation(), converse.model_fields.salted()


def _as_messages(body: Json, **from_the_path: object) -> Json:
    """A body of InvokeModel, less the fields that stand for Anthropic's headers."""
    return {name: value for name, value in body.items() if name not in _HEADER_FIELDS} | from_the_path


async def _converse(
    services: Services, request: TenantRequest, model: str, body: Json
) -> tuple[ConverseCall, Reply]:
    call = await in_thread_if_large(ConverseCall.parse, body)
    asked = await in_thread_if_large(call.to_request, "/model/{id}/converse", model)
    return call, await services.inference.start(origin_of(request), asked)


async def _invoke(services: Services, request: TenantRequest, body: Json) -> tuple[MessagesCall, Reply]:
    for name, neutral in _NEUTRAL_HEADERS.items():
        if header(request.scope, name.lower().encode()) not in (None, neutral):
            raise unsupported(name, f"The header {name}")
    tier = header(request.scope, _TIER_HEADER.encode())
    call = await in_thread_if_large(MessagesCall.parse, body | {"service_tier": tier} if tier else body)
    asked = await in_thread_if_large(call.to_request, "/model/{id}/invoke")
    return call, await services.inference.start(origin_of(request), asked)


def _streamed(reply: Reply, events: AsyncIterator[list[event_stream.TypedEvent]]) -> ReplyResponse:
    frames = ending_in_error(events, event_stream.event_frame, event_stream.exception_frame)
    headers = headers_for(reply.id) | {"x-amzn-bedrock-content-type": JSON, _TIER_HEADER: reply.tier}
    return ReplyResponse(reply, frames, event_stream.MEDIA_TYPE, headers)


router = Router(
    PREFIX + "{model:str}",
    route_handlers=[converse, converse_stream, invoke_model, invoke_model_with_response_stream, count_tokens],
    tags=["Bedrock"],
)
