import random
import re
from datetime import datetime, timedelta
from itertools import count

from saltgate.billing.core.clock import UNIX_EPOCH

_serial = count()
_chance = random.Random()  # keeps workers' ids apart; no id is a secret
_ID = re.compile(r"[a-z]+_[0-9a-f]{28}")


def new_id(prefix: str, now: datetime) -> str:
    """An id that sorts by age, so that a list is paged by its primary key."""
    return f"{ids_from(prefix, now)}{next(_serial) % 0x10000:04x}{_chance.getrandbits(40):010x}"


def ids_from(prefix: str, moment: datetime) -> str:
    """A bound that sorts before every id made at `moment` or later, and after all earlier ones."""
    return f"{prefix}_{int(moment.timestamp()) * 1_000_000 + moment.microsecond:014x}"


def first_id(prefix: str, moment: datetime) -> str:
    """The bound that `ids_from` gives, padded to the form of a whole id."""
    return f"{ids_from(prefix, max(moment, UNIX_EPOCH))}{0:014x}"


def time_of(row_id: str) -> datetime:
    """When an id was made."""
    return UNIX_EPOCH + timedelta(microseconds=int(row_id[-28:-14], 16))


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))
