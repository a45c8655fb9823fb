"""Reads a request to Stripe, and checks it against the SDK's own types."""

import re
import sys
from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Literal, NotRequired, Optional, Union, get_args, get_origin
from urllib.parse import parse_qsl

import stripe
from typing_extensions import get_type_hints, is_typeddict

_OPTIONS_NEED = {"StripeContext": stripe.StripeContext, "Mapping": Mapping, "Optional": Optional}


class WrongParameterError(Exception):
    pass


def read_params(form, params_type):
    tree = {}
    for name, value in parse_qsl(form, keep_blank_values=True):
        *parents, last = re.findall(r"[^\[\]]+", name)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return _convert(tree, params_type, "")


@cache
def _fields(params_type):
    names = _OPTIONS_NEED | vars(sys.modules[params_type.__module__])
    fields = get_type_hints(params_type, names, include_extras=True)
    options = stripe.RequestOptions.__annotations__ if "idempotency_key" in fields else ()  # sent as headers
    return {name: field for name, field in fields.items() if name not in options}


def _convert(value, wanted, path):
    origin, arguments = get_origin(wanted), get_args(wanted)
    if origin is NotRequired:
        return _convert(value, arguments[0], path)
    if origin in (Union, UnionType):
        # The SDK lets any text stand for an enum's future values. Stripe does not.
        is_enum = any(get_origin(one) is Literal and get_args(one) != ("",) for one in arguments)
        for option in (one for one in arguments if not (is_enum and one is str)):
            try:
                return _convert(value, option, path)
            except WrongParameterError:
                continue
    elif isinstance(value, dict) and is_typeddict(wanted):
        fields = _fields(wanted)
        required = {name for name, field in fields.items() if get_origin(field) is not NotRequired}
        if wrong := (value.keys() - fields.keys()) | (required - value.keys()):
            raise WrongParameterError(f"{path}: unknown or missing {wrong}")
        return {name: _convert(one, fields[name], f"{path}.{name}") for name, one in value.items()}
    elif isinstance(value, dict) and origin is list:
        return [_convert(value[str(index)], arguments[0], path) for index in range(len(value))]
    elif isinstance(value, dict):
        if origin is dict:
            return value
    elif wanted is str or (origin is Literal and value in arguments):
        return value
    elif wanted is int and re.fullmatch(r"-?\d+", value):
        return int(value)
    elif wanted is bool and value in ("true", "false"):
        return value == "true"
    raise WrongParameterError(f"{path}: {value!r} is no {wanted}")
