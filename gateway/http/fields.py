"""What Litestar refuses in a body or a query, with the field named as the client spells it."""

import re

from litestar.exceptions import ValidationException
from litestar.handlers import BaseRouteHandler
from litestar.params import QueryParameter

from gateway.errors import ApiError, invalid, missing_parameter

_BODY = "data"  # the argument that every handler takes it as
# msgspec locates these at the object, and has the field only in its message.
_OF_AN_OBJECT = re.compile(r"Object (missing required|contains unknown) field `(.{1,100})`")


def naming_the_field(exception: ValidationException, handler: BaseRouteHandler | None) -> ApiError | None:
    match exception.extra:
        case [{"message": str(problem)} as first, *_]:
            return _refusal(problem, _path_of(first.get("key", _BODY), handler))
    return None


def _path_of(key: str, handler: BaseRouteHandler | None) -> str:
    argument = handler.parsed_fn_signature.parameters.get(key) if handler else None
    if argument and isinstance(argument.kwarg_definition, QueryParameter):
        return argument.kwarg_definition.name or key
    return "" if key == _BODY else key


def _refusal(problem: str, path: str) -> ApiError:
    if not (found := _OF_AN_OBJECT.fullmatch(problem)):
        return invalid(path or None, f"'{path}': {problem}." if path else f"{problem}.")
    param = f"{path}.{found[2]}" if path else found[2]
    if found[1] == "missing required":
        return missing_parameter(param)
    return invalid(param, f"'{param}' is an unknown field.")
