"""The model list, which OpenAI and Anthropic have at one path. Anthropic's clients tell their version."""

from typing import Annotated

from litestar import Router, get
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.types import Scope

from saltgate.engine.text.chat import Json
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.headers import header
from saltgate.gateway.services import Services


def is_from_anthropic_client(scope: Scope) -> bool:
    return header(scope, b"anthropic-version") is not None


@get()
async def list_models(
    services: InjectedServices,
    request: TenantRequest,
    limit: Annotated[int, QueryParameter(ge=1, le=1000)] = 1000,
    after_id: FromQuery[str | None] = None,
    before_id: FromQuery[str | None] = None,
) -> Json:
    """The models that this key may use, and that have a price for its tenant."""
    names = list(services.models.prices_for(request.auth))
    names = names[_position(names, after_id, "after_id") + 1 :] if after_id else names
    names = names[: _position(names, before_id, "before_id")] if before_id else names
    page = names[-limit:] if before_id else names[:limit]
    data = [_model(services, request, name) for name in page]
    if not is_from_anthropic_client(request.scope):
        return {"object": "list", "data": data}
    first, last = (page[0], page[-1]) if page else (None, None)
    return {"data": data, "has_more": len(names) > limit, "first_id": first, "last_id": last}


@get("/{model:path}")
async def get_model(services: InjectedServices, request: TenantRequest, model: FromPath[str]) -> Json:
    """One model. An alias gives the model that it stands for."""
    for name in services.models.prices_for(request.auth):
        if any(one.strip("/") == model.strip("/") for one in (name, *_aliases(services, name))):
            return _model(services, request, name)
    raise services.models.unknown_model(request.auth, model.strip("/"))


def _position(names: list[str], name: str, param: str) -> int:
    if name not in names:
        raise invalid(param, f"'{param}' must be the id of a model in the list.")
    return names.index(name)


def _aliases(services: Services, name: str) -> list[str]:
    return [alias for alias, served in services.models.aliases.items() if served == name]


def _model(services: Services, request: TenantRequest, name: str) -> Json:
    context, aliases = services.models.served[name].max_model_len, _aliases(services, name)
    if is_from_anthropic_client(request.scope):
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": services.started_at.replace(microsecond=0),
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
            "aliases": aliases,
        }
    return {
        "id": name,
        "object": "model",
        "created": int(services.started_at.timestamp()),
        "owned_by": "saltgate",
        "max_model_len": context,
        "aliases": aliases,
    }


router = Router("/v1/models", route_handlers=[list_models, get_model], tags=["Models"])
