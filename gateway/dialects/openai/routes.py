from litestar import Router, get, post
from litestar.params import FromPath, JSONBody

from gateway.dialects.openai.chat import ChatCall
from gateway.dialects.openai.completions import CompletionCall
from gateway.dialects.openai.response import Json, respond
from gateway.http.access import TENANT, TenantRequest
from gateway.http.dependencies import InjectedServices
from gateway.http.origin import origin_of
from gateway.http.replies import ReplyResponse
from gateway.services import Services


@post("/chat/completions", status_code=200)
async def create_chat_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Chat Completions."""
    call = ChatCall.parse(data)
    return respond(call, await services.inference.start(origin_of(request), call.to_request()))


@post("/completions", status_code=200)
async def create_completion(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Completions. The prompt is text or token ids."""
    call = CompletionCall.parse(data)
    return respond(call, await services.inference.start(origin_of(request), call.to_request()))


@get("/models")
async def list_models(services: InjectedServices, request: TenantRequest) -> Json:
    """The models that this key may use, and that have a price for its tenant."""
    return {
        "object": "list",
        "data": [_model(services, name) for name in services.inference.prices_for(request.auth)],
    }


@get("/models/{model:path}")
async def get_model(services: InjectedServices, request: TenantRequest, model: FromPath[str]) -> Json:
    for name in services.inference.prices_for(request.auth):
        if name.strip("/") == model.strip("/"):
            return _model(services, name)
    raise services.inference.unknown_model(request.auth, model.strip("/"))


def _model(services: Services, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(services.started_at.timestamp()),
        "owned_by": "saltgate",
        "max_model_len": services.backends[name].max_model_len,
    }


router = Router(
    "/v1",
    route_handlers=[create_chat_completion, create_completion, list_models, get_model],
    opt=TENANT,
    tags=["OpenAI"],
)
