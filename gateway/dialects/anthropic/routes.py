import msgspec
from litestar import Router, post
from litestar.params import JSONBody

from engine.text.chat import Json
from gateway.dialects.anthropic.answer import message_events, whole_message
from gateway.dialects.anthropic.call import MessagesCall, MessagesPrompt
from gateway.dialects.anthropic.errors import error_body, headers_for
from gateway.dialects.shared import EVENT_STREAM, JSON, ending_in_error, named_event
from gateway.http.access import TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.openapi import documented
from gateway.http.origin import origin_of
from gateway.http.replies import ReplyResponse

PATH = "/v1/messages"
PING_SECONDS = 10


@post(status_code=200, opt=documented(MessagesCall))
async def create_message(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """Anthropic's Messages."""
    call = MessagesCall.parse(data)
    reply = await services.inference.start(origin_of(request), call.to_request(PATH))
    headers = headers_for(reply.id, reply.rates)
    if call.stream:
        events = message_events(call, reply, PING_SECONDS)
        body = ending_in_error(events, named_event, lambda error: named_event(error_body(error)))
        return ReplyResponse(reply, body, EVENT_STREAM, headers)

    async def whole() -> bytes:
        return msgspec.json.encode(await whole_message(call, reply))

    return ReplyResponse(reply, whole(), JSON, headers)


@post("/count_tokens", status_code=200, opt=documented(MessagesPrompt))
async def count_message_tokens(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> Json:
    prompt = MessagesPrompt.parse(data)
    return {
        "input_tokens": await services.inference.count_tokens(
            request.auth, prompt.model, prompt.conversation()
        )
    }


router = Router(PATH, route_handlers=[create_message, count_message_tokens], tags=["Anthropic"])
