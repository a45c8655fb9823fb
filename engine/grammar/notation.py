"""Pieces of llguidance's dialect of Lark, each on one line."""

import json
from typing import Any

from llguidance import regex_to_lark

from saltgate.engine.text.chat import Json

# At most one space at a time, or a model that favours whitespace would never get to the end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_ESCAPE = {"json_allow_general_unicode_escapes": True}
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf"\\'}


def json_of(schema: Any, definitions: Json | None = None) -> str:
    """A rule for JSON that follows a rewritten schema, with those of its `definitions` that it refers to."""
    nodes: list[Json] = []
    whole: Json = {"allOf": [_copy(schema, nodes)], "$defs": {}}
    for node in nodes:
        if definitions and "$ref" in node and (name := name_in(node["$ref"])) not in whole["$defs"]:
            whole["$defs"][name] = _copy(definitions[name], nodes)
    return f"%json {json.dumps(whole | {'x-guidance': _STYLE | _give_keys_one_spelling(nodes)})}"


def reference_to(name: str) -> str:
    return f"#/$defs/{name}"


def name_in(reference: str) -> str:
    return reference.rpartition("/")[2]


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    r"""A terminal for a regular expression, in which `\d` and `\w` are ASCII, as they are in a schema."""
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def _copy(schema: Any, nodes: list[Json]) -> Any:
    """Copies a schema, and adds the copy of each schema in it to `nodes`."""
    if isinstance(schema, list):
        return [_copy(one, nodes) for one in schema]
    if not isinstance(schema, dict):
        return schema
    nodes.append(node := dict(schema))
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties"):
            node[keyword] = {key: _copy(one, nodes) for key, one in value.items()}
        elif keyword in ("allOf", "anyOf", "prefixItems", "items", "additionalProperties"):
            node[keyword] = _copy(value, nodes)
    return node


def _give_keys_one_spelling(nodes: list[Json]) -> Json:
    r"""Returns the escapes to allow. llguidance takes `"\u0061"` for another key than `"a"`, with any value.

    It writes no printable character so in a key that matches a pattern, so the empty pattern can stand for
    other keys. Where that would clash with a schema for them or another pattern, no string may have `\u`.
    """
    open_ones = [node for node in nodes if _keys_of(node) and node.get("additionalProperties") is not False]
    if any(node.get("patternProperties") for node in nodes) or not all(map(_is_plainly_open, open_ones)):
        return _SHORT_ESCAPES
    for node in open_ones:
        node.pop("additionalProperties", None)  # llguidance needs these two with no `anyOf` between them
        node.pop("patternProperties", None)
        node.update(patternProperties={"": True}, additionalProperties=False)
    return _ANY_ESCAPE


def _is_plainly_open(node: Json) -> bool:
    return node.get("additionalProperties", True) is True and all(map(str.isprintable, _keys_of(node)))


def _keys_of(node: Json) -> list[str]:
    return [*node.get("properties", ()), *node.get("required", ())]
