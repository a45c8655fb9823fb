from dataclasses import dataclass
from importlib.metadata import version

from litestar import Router
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import (
    Components,
    OpenAPIMediaType,
    OpenAPIResponse,
    OpenAPIType,
    Operation,
    Schema,
    SecurityScheme,
)
from litestar.plugins import OpenAPISchemaPlugin
from litestar.typing import FieldDefinition

from billing.amounts import Amount
from gateway.http.access import PUBLIC


class AmountSchema(OpenAPISchemaPlugin):
    @staticmethod
    def is_plugin_supported_type(value: object) -> bool:
        return value is Amount

    def to_openapi_schema(self, field_definition: FieldDefinition, schema_creator: object) -> Schema:
        return Schema(
            type=OpenAPIType.STRING, pattern=r"^-?[0-9]+(\.[0-9]+)?$", description="An exact decimal."
        )


@dataclass
class OperationWithErrors(Operation):
    """Describes our error body, in place of the one that Litestar would send."""

    def __post_init__(self) -> None:
        text = Schema(type=OpenAPIType.STRING)
        param = Schema(type=[OpenAPIType.STRING, OpenAPIType.NULL])
        error = _object(error=_object(message=text, type=text, param=param, code=text))
        self.responses = {
            status: answer for status, answer in (self.responses or {}).items() if status != "400"
        }
        self.responses["default"] = OpenAPIResponse(
            description="An error.", content={"application/json": OpenAPIMediaType(schema=error)}
        )


def _object(**properties: Schema) -> Schema:
    return Schema(type=OpenAPIType.OBJECT, properties={**properties}, required=list(properties))


def openapi_config() -> OpenAPIConfig:
    return OpenAPIConfig(
        title="Saltgate",
        version=version("saltgate"),
        description="`/v1` takes a tenant's API key, and `/admin/v1` the admin key.",
        components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
        security=[{"key": []}],
        use_handler_docstrings=True,
        operation_id_creator=lambda handler, _method, _path: handler.handler_name,
        render_plugins=[JsonRenderPlugin(path="/")],
        openapi_router=Router("/openapi.json", route_handlers=[], opt=PUBLIC, include_in_schema=False),
    )
