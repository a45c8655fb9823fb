"""The model list, which OpenAI and Anthropic have at one path. Anthropic's clients tell their version."""

from collections.abc import Callable
from typing import Annotated, Literal

from litestar import Router, get
from litestar.params import FromPath, FromQuery, QueryParameter
from litestar.types import Scope

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.models.entry import ModelEntry, entries_for
from saltgate.gateway.dialects.models.formats import for_anthropic, for_openai
from saltgate.gateway.dialects.models.openrouter import for_openrouter
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.headers import header

Format = Annotated[Literal["openrouter"] | None, QueryParameter(name="format")]


def is_from_anthropic_client(scope: Scope) -> bool:
    return header(scope, b"anthropic-version") is not None


@get()
async def list_models(
    services: InjectedServices,
    request: TenantRequest,
    limit: Annotated[int, QueryParameter(ge=1, le=1000)] = 1000,
    after_id: FromQuery[str | None] = None,
    before_id: FromQuery[str | None] = None,
    asked: Format = None,
) -> Json:
    """The models that this key may use, and that have a price for its tenant."""
    entries, encode = entries_for(services.models, request.auth), _encoder(request, asked)
    names = [name for name, entry in entries.items() if entry.generates or not asked]
    names = names[_position(names, after_id, "after_id") + 1 :] if after_id else names
    names = names[: _position(names, before_id, "before_id")] if before_id else names
    page = names[-limit:] if before_id else names[:limit]
    data = [encode(entries[name]) for name in page]
    if encode is for_openrouter:
        return {"data": data}
    if encode is for_openai:
        return {"object": "list", "data": data}
    first, last = (page[0], page[-1]) if page else (None, None)
    return {"data": data, "has_more": len(names) > limit, "first_id": first, "last_id": last}


@get("/{model:path}")
async def get_model(
    services: InjectedServices, request: TenantRequest, model: FromPath[str], asked: Format = None
) -> Json:
    """One model. An alias, or the name of a model that has retired, gives the one that serves it."""
    serving = services.models.find(name := model.strip("/"))
    for entry in entries_for(services.models, request.auth).values():
        if entry.model is serving or any(one.strip("/") == name for one in (entry.id, *entry.aliases)):
            if asked and not entry.generates:
                raise invalid("format", "Only models that generate text are given in OpenRouter's format.")
            return _encoder(request, asked)(entry)
    raise services.models.unknown_model(request.auth, name)


def _encoder(request: TenantRequest, asked: str | None) -> Callable[[ModelEntry], Json]:
    if not asked:
        return for_anthropic if is_from_anthropic_client(request.scope) else for_openai
    if (currency := request.auth.tenant.currency) != "USD":
        raise invalid("format", f"OpenRouter takes prices in USD, and this tenant pays in {currency}.")
    return for_openrouter


def _position(names: list[str], name: str, param: str) -> int:
    if name not in names:
        raise invalid(param, f"'{param}' must be the id of a model in the list.")
    return names.index(name)


router = Router("/v1/models", route_handlers=[list_models, get_model], tags=["Models"])
