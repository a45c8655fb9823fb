"""A string's schema as regular expressions, for formats that write strings without quotes or escapes."""

import re

from saltgate.engine.text.chat import Json
from saltgate.engine.text.layout import escaped

STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
ENFORCED_FORMATS = "date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"

_ANY = "(?s:.*)"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_HOST = r"(?:[\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"
_IN_PATH = f"(?:{_IN_HOST}|[:@])"
_PATH = rf"(?://(?:(?:{_IN_HOST}|:)*@)?{_IN_HOST}*(?::\d*)?|/?{_IN_PATH}+)(?:/{_IN_PATH}*)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})*",
    "uuid": "-".join(f"[0-9A-Fa-f]{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(?:\?(?:{_IN_PATH}|[/?])*)?(?:#(?:{_IN_PATH}|[/?])*)?",
}
_ESCAPE_OR_CLASS = re.compile(r"\\[^AbBzZ]|\[(?:\\.|[^\\\]\[])*\]")
_ANCHOR_OR_FLAG = re.compile(r"[$^\\]|\(\?[^:]")


def can_be_unquoted(schema: Json) -> bool:
    """Whether `patterns_of` can express a schema. If not, JSON's compiler gets it, and names mistakes."""
    lengths = schema.get("minLength", 0), schema.get("maxLength", 0)
    name, pattern = schema.get("format", ""), schema.get("pattern", "")
    return (
        all(type(length) is int and 0 <= length < 2**31 for length in lengths)
        and isinstance(schema.get("enum", []), list)
        and isinstance(name, str)
        and (name in _FORMATS or name not in ENFORCED_FORMATS)
        and isinstance(pattern, str)
        and pattern.isprintable()
        and not _ANCHOR_OR_FLAG.search(_ESCAPE_OR_CLASS.sub("", _between_anchors(pattern)[1]))
    )


def patterns_of(schema: Json) -> list[str]:
    """The patterns that a valid string matches in full. The schema must be one that `can_be_unquoted`."""
    patterns = [_FORMATS[schema["format"]]] if schema.get("format") in _FORMATS else []
    if "const" in schema:
        patterns.append(escaped(schema["const"]))
    if "enum" in schema:
        patterns.append("|".join(escaped(one) for one in schema["enum"] if isinstance(one, str)))
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if "pattern" in schema:
        before, pattern, after = _between_anchors(schema["pattern"])
        patterns.append(f"{before}(?:{pattern}){after}")
    return patterns


def _between_anchors(pattern: str) -> tuple[str, str, str]:
    """Splits a pattern into what may precede, itself and what may follow. `^a|b$` narrows to `^(a|b)$`."""
    body = pattern.removeprefix("^")
    before = _ANY if body == pattern else ""
    is_escaped = (len(body[:-1]) - len(body[:-1].rstrip("\\"))) % 2
    return (before, body[:-1], "") if body.endswith("$") and not is_escaped else (before, body, _ANY)
