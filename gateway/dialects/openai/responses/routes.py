from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import msgspec
from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.openai.responses.answer import Answer
from saltgate.gateway.dialects.openai.responses.call import ResponsesCall
from saltgate.gateway.dialects.openai.responses.storage import Storage
from saltgate.gateway.dialects.shared import saltgate_note
from saltgate.gateway.errors import invalid, unsupported
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.http.access import NEEDS_DATABASE, TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.direct import direct_post
from saltgate.gateway.http.openapi import documented
from saltgate.gateway.http.origin import origin_of
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.request import Origin
from saltgate.gateway.services import Services


@direct_post("/", ResponsesCall)
async def create_response(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Responses."""
    return await serve_response(services, origin_of(request), data)


async def serve_response(services: Services, origin: Origin, body: Json) -> ReplyResponse:
    call = await in_thread_if_large(ResponsesCall.parse, body)
    storage = Storage(services, origin.caller.tenant.id, is_batch=origin.is_batch)
    conversation, items = await in_thread_if_large(call.conversation, await storage.earlier(call))
    with _blaming_input():
        reply = await services.inference.start(origin, call.to_request(conversation))
    return Answer(call, items, reply, storage).respond()


@contextmanager
def _blaming_input() -> Iterator[None]:
    """Makes an error about the messages name `input`, which is this dialect's field for them."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise


@post("/input_tokens", status_code=200, opt=documented(ResponsesCall))
async def count_input_tokens(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> Json:
    call = await in_thread_if_large(ResponsesCall.parse, data)
    earlier = await Storage(services, request.auth.tenant.id).earlier(call)
    conversation, _ = await in_thread_if_large(call.conversation, earlier)
    if call.truncation == "auto":
        call.omissions.add("truncation", "The count is of the whole input.")
    with _blaming_input():
        tokens = await services.models.count_tokens(
            request.auth, call.model, conversation, call.salted(), call.omissions
        )
    return {"object": "response.input_tokens", "input_tokens": tokens} | saltgate_note(call.omissions)


@get("/{response_id:str}", opt=NEEDS_DATABASE)
async def get_response(
    services: InjectedServices,
    request: TenantRequest,
    response_id: FromPath[str],
    stream: FromQuery[bool] = False,
) -> Json:
    if stream:
        raise unsupported("stream", "'stream' (events are not stored)")
    stored = await Storage(services, request.auth.tenant.id).response(response_id)
    return msgspec.json.decode(stored, type=Json)


@get("/{response_id:str}/input_items", opt=NEEDS_DATABASE)
async def list_input_items(
    services: InjectedServices,
    request: TenantRequest,
    response_id: FromPath[str],
    after: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=100)] = 20,
    order: FromQuery[Literal["asc", "desc"]] = "desc",
) -> Json:
    """A response's input items, with those of the responses that it went on from."""
    items = await Storage(services, request.auth.tenant.id).input_items(response_id)
    items = list({item.id: item for item in items}.values())[:: 1 if order == "asc" else -1]
    if after is not None:
        if after not in (ids := [item.id for item in items]):
            raise invalid("after", "'after' must be the id of one of this response's input items.")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    return {
        "object": "list",
        "data": [item.wire() for item in page],
        "first_id": page[0].id if page else "",
        "last_id": page[-1].id if page else "",
        "has_more": len(items) > limit,
    }


@delete("/{response_id:str}", status_code=200, opt=NEEDS_DATABASE)
async def delete_response(
    services: InjectedServices, request: TenantRequest, response_id: FromPath[str]
) -> Json:
    await Storage(services, request.auth.tenant.id).delete(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


router = Router(
    "/responses",
    route_handlers=[create_response, count_input_tokens, get_response, list_input_items, delete_response],
)
