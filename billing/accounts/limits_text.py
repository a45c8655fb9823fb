"""Limits for each model as people type them, a line for each, on the command line and in the console."""

import re

import msgspec
from msgspec.structs import asdict

from saltgate.billing.accounts.limits import LimitsByModel, ModelLimits
from saltgate.billing.core.amounts import decode_amount
from saltgate.billing.core.fields import located

EXAMPLE = "NAME: daily_budget=5, requests_per_minute=60"
LIMIT_NAMES = ", ".join(ModelLimits.__struct_fields__)

_SETTING = re.compile(r"\s*([\w-]+)\s*=\s*(\S+)\s*")


def parse_model_limits(text: str) -> LimitsByModel:
    """Raises `ValueError` with what to type instead."""
    models: LimitsByModel = {}
    for line in filter(str.strip, text.splitlines()):
        name, _, settings = (part.strip() for part in line.rpartition(":"))  # a name may have colons too
        if not name:
            raise ValueError(f"Expected a model and its limits, such as {EXAMPLE!r}")
        if name in models:
            raise ValueError(f"Expected {name!r} only once, with commas between its limits")
        models[name] = _parsed(name, settings)
    return models


def format_model_limits(models: LimitsByModel) -> str:
    return "\n".join(f"{name}: {_formatted(limits)}" for name, limits in models.items())


def _parsed(model: str, settings: str) -> ModelLimits:
    values = {}
    for setting in settings.split(","):
        if not (parts := _SETTING.fullmatch(setting)):
            raise ValueError(f"Expected LIMIT=VALUE for {model!r}, not {setting.strip()[:100]!r}")
        if (name := parts[1].replace("-", "_")) not in ModelLimits.__struct_fields__ or name in values:
            raise ValueError(f"Expected each of {LIMIT_NAMES} at most once for {model!r}, not {name[:100]!r}")
        values[name] = parts[2]
    try:
        return msgspec.convert(values, ModelLimits, strict=False, dec_hook=decode_amount)
    except msgspec.ValidationError as error:
        problem, name = located(error)
        expected = problem if name.endswith("_budget") else "Expected a whole number from 1 to a trillion"
        raise ValueError(f"{expected}, as the {name} of {model!r}") from None


def _formatted(limits: ModelLimits) -> str:
    return ", ".join(f"{name}={limit}" for name, limit in asdict(limits).items() if limit is not None)
