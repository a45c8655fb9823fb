"""What the audit log keeps of a struct, and a walk through what it has kept."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import asdict

from saltgate.billing.core.amounts import Amount, encode_amount

Fields = dict[str, Any]
FieldPath = tuple[str, ...]

_SECRETS = "secret", "api_key", "api_keys", "password", "token", "_hash", "_sha256"
_PROPORTIONS = "percent", "multiplier", "share"


def fields_of(thing: Struct | None, like: Struct | None = None) -> Fields:
    """The fields that are set, without secrets. With `like`, only those that it sets too, at each depth."""
    return {
        name: _plain(value, getattr(like, name, None))
        for name, value in (asdict(thing) if thing else {}).items()
        if value is not UNSET and (value is None or not name.endswith(_SECRETS))
        if like is None or getattr(like, name, UNSET) is not UNSET
    }


def as_json(fields: Fields) -> Fields:
    converted: Fields = msgspec.to_builtins(fields, enc_hook=encode_amount, str_keys=True)
    return converted


def money_paths(*all_fields: Fields) -> list[list[str]]:
    """Where the amounts of money are. JSON cannot tell them from text, such as a reference."""
    found = (path for fields in all_fields for path, value in leaves(fields) if isinstance(value, Amount))
    money = {path for path in found if not any(word in "".join(path) for word in _PROPORTIONS)}
    return sorted(map(list, money))


def leaves(fields: Mapping[str, Any], within: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Each plain value or list of them, with its path. Objects in a list go by their names, or from 1."""
    for name, value in fields.items():
        path = (*within, str(name))
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from leaves(
                {one.get("name") or str(place): one for place, one in enumerate(value, 1)}, path
            )
        elif isinstance(value, dict):
            yield from leaves(value, path)
        else:
            yield path, value


def _plain(value: object, like: object = None) -> object:
    if isinstance(value, Struct):
        return fields_of(value, like if isinstance(like, Struct) else None)
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
