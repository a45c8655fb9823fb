"""Reads a request's end user and tags. No value is refused: one that cannot be used is named as ignored."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

import msgspec

from saltgate.billing.metering.attribution.names import MOST_TAGS, Attribution, recorded_name
from saltgate.gateway.omissions import Omissions

_END_USER_KEYS = ("end_user", "user_id", "user")
_WITH_SESSION = re.compile(r"(user_[0-9a-f]{64}_account_[0-9a-f-]{0,36})_session_[0-9a-f-]{36}")
_LONGEST_SESSION = 4096


class _Session(msgspec.Struct):
    device_id: str
    session_id: str
    account_uuid: str = ""


def name_in(value: object, param: str, omissions: Omissions) -> str | None:
    """The name in a field that should be text. A whole number is taken for its digits."""
    if value is None or value == "":
        return None
    if isinstance(value, str) or type(value) is int:
        return recorded_name(str(value))
    omissions.add(param, "Only text names an end user.")
    return None


def end_user_in_metadata(metadata: object, omissions: Omissions) -> str | None:
    """Anthropic's `metadata.user_id`."""
    if not isinstance(metadata, Mapping):
        if metadata:
            omissions.add("metadata", "Only an object with a 'user_id' is recorded.")
        return None
    if metadata.keys() - {"user_id"}:
        omissions.add("metadata", "Only its 'user_id' is recorded.")
    user_id = metadata.get("user_id")
    person = _without_session(user_id) if isinstance(user_id, str) else user_id
    return name_in(person, "metadata.user_id", omissions)


def from_request_metadata(metadata: object, omissions: Omissions) -> Attribution:
    """Bedrock's `requestMetadata`: one of `_END_USER_KEYS` is the end user, and each other entry a tag."""
    if not isinstance(metadata, Mapping):
        if metadata:
            omissions.add("requestMetadata", "Only an object is recorded.")
        return Attribution()
    user_key = next((key for key in _END_USER_KEYS if key in metadata), None)
    entries = ((key, value) for key, value in metadata.items() if key != user_key)
    tags = [f"{key}={value}" for key, value in islice(entries, MOST_TAGS) if isinstance(value, str | int)]
    if len(tags) < len(metadata) - bool(user_key):
        omissions.add("requestMetadata", f"Only text is recorded, and only of the first {MOST_TAGS} entries.")
    end_user = name_in(metadata.get(user_key), f"requestMetadata.{user_key}", omissions)
    return Attribution(end_user, tuple(dict.fromkeys(map(recorded_name, tags))))


def _without_session(user_id: str) -> str:
    """Claude Code's id, in either of its forms, less the part that would make each session a new end user."""
    if older := _WITH_SESSION.fullmatch(user_id):
        return older[1]
    if user_id.startswith("{") and len(user_id) <= _LONGEST_SESSION:
        with suppress(msgspec.MsgspecError, RecursionError, UnicodeError):
            session = msgspec.json.decode(user_id, type=_Session)
            return f"user_{session.device_id}_account_{session.account_uuid}"
    return user_id
