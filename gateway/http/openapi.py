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

from billing.amounts import Amount
from gateway.http.access import PUBLIC
from gateway.http.errors import ErrorBody


class AmountSchema(OpenAPISchemaPlugin):
    @staticmethod
    def is_plugin_supported_type(value: object) -> bool:
        return value is Amount

    def to_openapi_schema(self, field_definition: FieldDefinition, schema_creator: object) -> Schema:
        return Schema(
            type=OpenAPIType.STRING, pattern=r"^-?[0-9]+(\.[0-9]+)?$", description="An exact decimal."
        )


class _WithOurErrors(JsonRenderPlugin):
    """Describes our error body, in place of the one that Litestar would send."""

    def render(self, request: Request[Any, Any, Any], openapi_schema: dict[str, Any]) -> bytes:
        [error], schemas = msgspec.json.schema_components(
            [ErrorBody], ref_template="#/components/schemas/{name}"
        )
        openapi_schema["components"]["schemas"] |= schemas
        for path in openapi_schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("400", None)
                operation["responses"]["default"] = {
                    "description": "An error.",
                    "content": {"application/json": {"schema": error}},
                }
        return super().render(request, openapi_schema)


def _operation_id(handler: HTTPRouteHandler, _method: object, path: Sequence[object]) -> str:
    """Some handlers serve both the operator and a tenant's account."""
    return f"account_{handler.handler_name}" if "account" in path else handler.handler_name


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Saltgate",
        version=version("saltgate"),
        description="`/v1` takes a tenant's API key, and `/admin/v1` the admin key.",
        components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
        security=[{"key": []}],
        use_handler_docstrings=True,
        operation_id_creator=_operation_id,
        render_plugins=[_WithOurErrors(path="/", media_type=MediaType.JSON)],
        openapi_router=Router("/openapi.json", route_handlers=[], opt=PUBLIC, include_in_schema=False),
    )
