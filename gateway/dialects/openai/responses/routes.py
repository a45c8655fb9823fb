from typing import Annotated, Literal

import msgspec
from litestar import Router, delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody, QueryParameter

from engine.text.chat import Json
from gateway.dialects.openai import generating
from gateway.dialects.openai.responses.call import ResponsesCall
from gateway.dialects.openai.responses.storage import Storage
from gateway.errors import invalid, unsupported
from gateway.http.access import NEEDS_DATABASE, TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.openapi import documented
from gateway.http.origin import origin_of
from gateway.http.replies import ReplyResponse


@post(status_code=200, opt=documented(ResponsesCall))
async def create_response(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Responses."""
    return await generating.response(services, origin_of(request), data)


@post("/input_tokens", status_code=200, opt=documented(ResponsesCall))
async def count_input_tokens(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> Json:
    call = ResponsesCall.parse(data)
    conversation, _ = call.conversation(await Storage(services, request.auth.tenant.id).earlier(call))
    with generating.blaming_input():
        tokens = await services.inference.count_tokens(request.auth, call.model, conversation)
    return {"object": "response.input_tokens", "input_tokens": tokens}


@get("/{response_id:str}")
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


@get("/{response_id:str}/input_items")
async def list_input_items(
    services: InjectedServices,
    request: TenantRequest,
    response_id: FromPath[str],
    after: FromQuery[str | None] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=100)] = 20,
    order: FromQuery[Literal["asc", "desc"]] = "desc",
) -> Json:
    """With those of the responses that it went on from."""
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
