"""The `[models."name"]` tables of saltgate.toml, checked as the flags are, with their names and aliases."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import click

from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_label
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.engine.config import EngineConfig
from saltgate.gateway.cli.settings import SECRETS, as_text, config_path, did_you_mean, in_file, known_settings
from saltgate.gateway.config import PoolConfig

_TIER_SIZES = "ram_cache_tokens", "disk_cache_tokens"
_SHARE = click.FloatRange(0, 1, min_open=True)
_MISPLACED = {
    "served_model_name": "is the table's name; give other names as aliases",
    "gpu_memory_utilization": "is for all models together; move it above the first table, and divide it "
    "with memory_share",
    **dict.fromkeys(("url", "api_key", "tokenizer"), 'is for an upstream, whose table is [upstreams."name"]'),
}


@dataclass(frozen=True)
class ModelTable:
    """One model's table. What it leaves out is `None` or empty; `settings` are by their flags' names."""

    model: str | None = None
    aliases: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    memory_share: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def model_tables() -> dict[str, ModelTable]:
    """The file's tables of models by served name, in the file's order."""
    tables = in_file("models", {})
    return {checked_name(name, place_of(name)): _table(name, table) for name, table in tables.items()}


def place_of(name: str) -> str:
    """How an error about a table begins."""
    return f"{config_path()}, model {name!r}"


def _table(name: str, table: object) -> ModelTable:
    place = place_of(name)
    if not isinstance(table, dict):
        raise click.ClickException(
            f"{config_path()}: {name!r} under [models] is not a table; give each model one, "
            'such as [models."my-model"]'
        )
    types = _types()
    values: dict[str, Any] = {}
    for spelling, value in table.items():
        if (key := spelling.replace("-", "_")) in values:
            raise click.ClickException(f"{place}: {key} is given twice")
        if key in ("aliases", "fallbacks"):
            values[key] = checked_names(value, place, key)
        elif key in types:
            values[key] = _converted(place, key, value, types[key])
        elif isinstance(value, dict):
            whole = _dotted(f"{name}.{spelling}", value)
            raise click.ClickException(f'{place}: a name with a dot needs quotes, as in [models."{whole}"]')
        elif key in _MISPLACED:
            raise click.ClickException(f"{place}: {key} {_MISPLACED[key]}")
        elif key in {*known_settings(), *SECRETS, "version"}:
            raise click.ClickException(
                f"{place}: {key} is for the whole server; move it above the first table"
            )
        else:
            hint = did_you_mean(key, [*types, "aliases", "fallbacks"])
            raise click.ClickException(f"{place}: unknown setting {spelling!r}{hint}")
    own = {key: values.pop(key) for key in ("model", "aliases", "fallbacks", "memory_share") if key in values}
    return ModelTable(**own, settings=values)


def _types() -> dict[str, click.ParamType[Any]]:
    of_pools = (one.name for one in fields(PoolConfig))
    keys = {*EngineConfig.__struct_fields__, *_TIER_SIZES, *of_pools} - _MISPLACED.keys()
    return {key: one.type for key, one in known_settings().items() if key in keys} | {"memory_share": _SHARE}


def _converted(place: str, key: str, value: object, kind: click.ParamType[Any]) -> object:
    try:
        converted = kind.convert(as_text(place, key, value), None, None)
    except click.BadParameter as error:
        raise click.ClickException(f"{place}: {key}: {error.message}") from error
    if isinstance(converted, float) and math.isnan(converted):  # it passes every range
        raise click.ClickException(f"{place}: {key} must be a number, not nan")
    return converted


def _dotted(name: str, table: dict[str, Any]) -> str:
    """The model's name as it was typed, where TOML took its dots for tables within tables."""
    inner = next((key for key, value in table.items() if isinstance(value, dict)), None)
    return name if inner is None else _dotted(f"{name}.{inner}", table[inner])


def checked_name(name: str, place: str) -> str:
    """Refuse a model's name that is not a valid label, since it could never have a price."""
    try:
        if checked_label(name, "name") == name:
            return name
    except InvalidInputError as error:
        raise click.ClickException(f"{place}: {name!r} cannot name a model: {error}") from error
    raise click.ClickException(f"{place}: write {name!r} as {checked_label(name, 'name')!r}")


def checked_names(value: object, place: str, key: str) -> tuple[str, ...]:
    names: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and "," not in name for name in names):
        raise click.ClickException(
            f'{place}: {key} must be a list of names without commas, such as ["fast", "chat"], not {value!r}'
        )
    return tuple(checked_name(name, f"{place}: {key}") for name in names)


def check_links(models: Mapping[str, ModelDefinition]) -> None:
    """Refuses an alias that is served itself or is given twice, and a fallback that is no other model."""
    for name, fallback in ((name, one) for name, model in models.items() for one in model.fallbacks):
        if fallback == name or fallback not in models:
            raise click.ClickException(
                f"{place_of(name)}: fallbacks has {fallback!r}, which is no other model here"
            )
    targets: dict[str, str] = {}
    for name, alias in ((name, one) for name, model in models.items() for one in model.aliases):
        place = f"{place_of(name)}: aliases has {alias!r}"
        if alias in models:
            raise click.ClickException(f"{place}, which is a served name already")
        if alias in targets:
            twin = " twice" if targets[alias] == name else f", and so has the model {targets[alias]!r}"
            raise click.ClickException(place + twin)
        targets[alias] = name
