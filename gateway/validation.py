import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from saltgate.billing.core.amounts import decode_amount
from saltgate.billing.core.fields import located
from saltgate.gateway.errors import ApiError, invalid, missing_parameter

T = TypeVar("T")

_MISSING = re.compile(r"Object missing required field `(\w+)`")


def validated(
    schema: type[T],
    fields: Mapping[str, object],
    *,
    strict: bool = True,
    keep_nulls: bool = False,
    at: str = "",
) -> T:
    """Convert `fields` to `schema`, or raise an `ApiError` that names the field at fault.

    Without `keep_nulls`, a `None` means the default. `at` is the path of `fields` in the request.
    """
    given = {name: value for name, value in fields.items() if keep_nulls or value is not None}
    try:
        return msgspec.convert(given, schema, strict=strict, dec_hook=decode_amount)
    except msgspec.ValidationError as error:
        raise _naming_the_field(error, at) from None


def _naming_the_field(error: msgspec.ValidationError, at: str) -> ApiError:
    problem, inner_path = located(error)
    path = f"{at}.{inner_path}".strip(".")
    if missing := _MISSING.fullmatch(problem):
        param = f"{path}.{missing[1]}".lstrip(".")
        return missing_parameter(param)
    return invalid(path or None, f"'{path}': {problem[:200]}." if path else f"{problem[:200]}.")
