import re
import secrets
from datetime import datetime
from itertools import count

_serial = count()
_ID = re.compile(r"[a-z]+_[0-9a-f]{28}")


def new_id(prefix: str, now: datetime) -> str:
    """An id that sorts by age, so that a list is paged by its primary key."""
    microseconds = int(now.timestamp()) * 1_000_000 + now.microsecond
    return f"{prefix}_{microseconds:014x}{next(_serial) % 0x10000:04x}{secrets.token_hex(5)}"


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))
