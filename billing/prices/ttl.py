import re

from saltgate.billing.core.errors import InvalidInputError

_TTL = re.compile(r"([1-9][0-9]{0,8})([smh])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}


def ttl_seconds(ttl: str, param: str) -> int:
    if not (parts := _TTL.fullmatch(ttl)):
        problem = f"has the TTL {ttl!r}; a TTL is a whole number and s, m or h, such as 5m."
        raise InvalidInputError.of(param, problem)
    return int(parts[1]) * _UNIT_SECONDS[parts[2]]


def ttl_name(seconds: int) -> str:
    unit = next(unit for unit in "hms" if seconds % _UNIT_SECONDS[unit] == 0)
    return f"{seconds // _UNIT_SECONDS[unit]}{unit}"
