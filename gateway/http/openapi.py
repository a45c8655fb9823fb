"""The OpenAPI document at /openapi.json."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec
from litestar import MediaType, Request, Router
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, OpenAPIType, Schema, SecurityScheme
from litestar.plugins import OpenAPISchemaPlugin
from litestar.typing import FieldDefinition

from saltgate.billing.core.amounts import Amount
from saltgate.gateway.http.access import PUBLIC
from saltgate.gateway.http.errors import ErrorBody


class AmountSchema(OpenAPISchemaPlugin):
    @staticmethod
    def is_plugin_supported_type(value: object) -> bool:
        return value is Amount

    def to_openapi_schema(self, field_definition: FieldDefinition, schema_creator: object) -> Schema:
        return Schema(
            type=OpenAPIType.STRING, pattern=r"^-?[0-9]+(\.[0-9]+)?$", description="An exact decimal."
        )


def documented(fields: type[msgspec.Struct]) -> dict[str, object]:
    """The `opt` that documents a body, or else a query, which the route's handler parses by itself."""
    return {"documented": fields}


class _WithOurSchemas(JsonRenderPlugin):
    """Describes our errors in place of those that Litestar would send, and what is `documented`."""

    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        structs = {
            (route.path_format, min(handler.http_methods).lower()): handler.opt["documented"]
            for route in request.app.routes
            for handler in getattr(route, "route_handlers", ())
            if "documented" in handler.opt
        }
        [error, *references], schemas = msgspec.json.schema_components(
            [ErrorBody, *structs.values()], ref_template="#/components/schemas/Wire{name}"
        )
        openapi_schema["components"]["schemas"] |= {f"Wire{name}": one for name, one in schemas.items()}
        for ((path, method), struct), reference in zip(structs.items(), references, strict=True):
            operation = openapi_schema["paths"][path][method]
            if "requestBody" in operation:
                operation["requestBody"]["content"] = _json(reference)
            else:
                operation["parameters"] = _query(schemas[struct.__name__])
        for path in openapi_schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("400", None)
                operation["responses"]["default"] = {"description": "An error.", "content": _json(error)}
                if operation.get("tags") in (["Anthropic"], ["Bedrock"]):
                    operation["responses"]["default"] = {"description": "An error, in this API's shape."}
        return super().render(request, openapi_schema)


def _query(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
        for name, field in schema["properties"].items()
    ]


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _operation_id(handler: HTTPRouteHandler, _method: object, path: Sequence[object]) -> str:
    """The handler's name, with a prefix where it may be at another path as well."""
    prefix = "account" if "account" in path else {"v2": "v2", "rerank": "root"}.get(str(path[0]))
    if "tenants" in path and "sign-in" in path:
        prefix = "tenant"
    return f"{prefix}_{handler.handler_name}" if prefix else handler.handler_name


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Saltgate",
        version=version("saltgate"),
        description="`/v1` and `/model` take a tenant's API key, and `/admin/v1` the admin key.",
        components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
        security=[{"key": []}],
        use_handler_docstrings=True,
        operation_id_creator=_operation_id,
        render_plugins=[_WithOurSchemas(path="/", media_type=MediaType.JSON)],
        openapi_router=Router("/openapi.json", route_handlers=[], opt=PUBLIC, include_in_schema=False),
    )
