import msgspec
from litestar import Router, post
from litestar.params import JSONBody

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.anthropic.answer import message_events, whole_message
from saltgate.gateway.dialects.anthropic.call import MessagesCall, MessagesPrompt
from saltgate.gateway.dialects.anthropic.errors import error_body, headers_for
from saltgate.gateway.dialects.shared import (
    EVENT_STREAM,
    JSON,
    KEEP_ALIVE_SECONDS,
    ending_in_error,
    named_event,
    saltgate_note,
)
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.direct import direct_post
from saltgate.gateway.http.openapi import documented
from saltgate.gateway.http.origin import origin_of
from saltgate.gateway.http.replies import ReplyResponse

PATH = "/v1/messages"


@direct_post("/", MessagesCall)
async def create_message(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """Anthropic's Messages."""
    call = await in_thread_if_large(MessagesCall.parse, data)
    reply = await services.inference.start(
        origin_of(request), await in_thread_if_large(call.to_request, PATH)
    )
    headers = headers_for(reply.id, reply.rates)
    if call.stream:
        events = message_events(call, reply, KEEP_ALIVE_SECONDS)
        body = ending_in_error(events, named_event, lambda error: named_event(error_body(error)))
        return ReplyResponse(reply, body, EVENT_STREAM, headers)

    async def whole() -> bytes:
        return msgspec.json.encode(await whole_message(call, reply))

    return ReplyResponse(reply, whole(), JSON, headers)


@post("/count_tokens", status_code=200, opt=documented(MessagesPrompt))
async def count_message_tokens(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> Json:
    prompt = await in_thread_if_large(MessagesPrompt.parse, data)
    conversation = await in_thread_if_large(prompt.conversation)
    tokens = await services.models.count_tokens(
        request.auth, prompt.model, conversation, prompt.salted(), prompt.omissions
    )
    return {"input_tokens": tokens} | saltgate_note(prompt.omissions)


router = Router(PATH, route_handlers=[create_message, count_message_tokens], tags=["Anthropic"])
