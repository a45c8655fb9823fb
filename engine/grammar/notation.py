"""Pieces of llguidance's dialect of Lark, each on one line."""

import json

from llguidance import regex_to_lark

from saltgate.engine.text.chat import Json

# At most one space at a time, or a model that favours whitespace would never get to the end.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}


def json_of(schema: Json, *, exact: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE | {'lenient': not exact}})}"


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    r"""A terminal for a regular expression, in which `\d` and `\w` are ASCII, as they are in a schema."""
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"
