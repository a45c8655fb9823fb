"""Gives a record's fields one form, whether they come from JSON or are PostgreSQL's text."""

import csv
import json
from collections.abc import Callable
from datetime import UTC, datetime

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.importing.litellm.values import Fields

_TRUTH = {"t": True, "true": True, "f": False, "false": False}
_NOTHING = "", "{}", "[]", "null", "NULL", "\\N"


def normalized(record: Fields, place: str) -> Fields:
    """The fields that have a value."""
    fields = {}
    for name, value in record.items():
        if isinstance(value, str) and value not in _NOTHING and name in _READERS:
            read, form = _READERS[name]
            try:
                fields[name] = read(value)
            except (ValueError, KeyError, RecursionError, OverflowError, csv.Error):
                raise InvalidInputError(f"{place}: {name} must be {form}") from None
        elif value is not None and value not in (*_NOTHING, [], {}):
            fields[name] = value
    return fields


def is_false(value: object) -> bool:
    """For a field whose type is not known."""
    return not value or str(value).lower() in ("f", "false", "0", "0.0")


def _array(text: str) -> object:
    if text.startswith("["):
        return json.loads(text)
    if not (text.startswith("{") and text.endswith("}")):
        raise ValueError
    return next(csv.reader([text[1:-1]], escapechar="\\", doublequote=False, skipinitialspace=True))


def _time(text: str) -> datetime:
    """LiteLLM's tables have no time zone, and hold UTC."""
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_JSON = "metadata", "budget_limits", "model_max_budget", "model_rpm_limit", "model_tpm_limit"
_READERS: dict[str, tuple[Callable[[str], object], str]] = {
    **dict.fromkeys(("models", "allowed_models", "allowed_routes"), (_array, "a list, such as {a,b}")),
    **dict.fromkeys(("expires", "budget_reset_at", "deleted_at"), (_time, "a time such as 2027-01-31 18:00")),
    **dict.fromkeys((*_JSON, "litellm_params", "model_info"), (json.loads, "JSON")),
    "blocked": (lambda text: _TRUTH[text.lower()], "t or f"),
}
