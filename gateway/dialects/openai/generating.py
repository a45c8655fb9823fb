"""The routes that generate, apart from HTTP, so that a batch's lines go the same way."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from engine.errors import InvalidRequestError
from engine.text.chat import Json
from gateway.dialects.openai.chat import ChatCall
from gateway.dialects.openai.chat_choices import ChatChoices
from gateway.dialects.openai.completions import CompletionCall
from gateway.dialects.openai.response import respond
from gateway.dialects.openai.responses.answer import Answer
from gateway.dialects.openai.responses.call import ResponsesCall
from gateway.dialects.openai.responses.storage import Storage
from gateway.http.replies import ReplyResponse
from gateway.inference.request import Origin
from gateway.services import Services


async def chat_completion(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = ChatCall.parse(body)
    reply = await services.inference.start(origin, call.to_request())
    return respond(call, ChatChoices(logprobs=call.logprobs), reply)


async def completion(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = CompletionCall.parse(body)
    return respond(call, call, await services.inference.start(origin, call.to_request()))


async def response(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = ResponsesCall.parse(body)
    storage = Storage(services, origin.caller.tenant.id, is_batch=origin.is_batch)
    conversation, items = call.conversation(await storage.earlier(call))
    with blaming_input():
        reply = await services.inference.start(origin, call.to_request(conversation))
    return Answer(call, items, reply, storage).respond()


@contextmanager
def blaming_input() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise


BY_PATH: dict[str, Callable[[Services, Origin, Json], Awaitable[ReplyResponse]]] = {
    "/v1/chat/completions": chat_completion,
    "/v1/completions": completion,
    "/v1/responses": response,
}
