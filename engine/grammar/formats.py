"""The string formats that are enforced, as regular expressions that a whole string must match.

They leave out what common parsers refuse though the standards allow it, such as leap seconds and the year 0.
"""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_MINUTE})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"

_HEX = "[0-9A-Fa-f]"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = f"{_HEX}{{1,4}}"


def _up_to(count: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{0,{count - 1}}})?" if count else ""


_IPV6 = "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_up_to(n)}::{_up_to(7 - n)}" for n in range(8))])
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_DOMAIN_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"  # a count would be too slow beside a `pattern`
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_HOST = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_IN_PATH = f"(?:{_IN_HOST}|[:@])"
_AUTHORITY = rf"(?:(?:{_IN_HOST}|:)*@)?(?:{_IN_HOST}*|\[(?:{_IPV6})\])(?::\d*)?"
_PATH = rf"(?:(?://{_AUTHORITY}|/?{_IN_PATH}+)(?:/{_IN_PATH}*)*|/?)"
_QUERY = f"(?:{_IN_PATH}|[/?])*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN_LABEL}(?:\.{_DOMAIN_LABEL})*",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"(?:{_IPV6})",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(?:\?{_QUERY})?(?:#{_QUERY})?",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},  # pydantic's
}
