"""Which models run, and how: `--model` and the shared settings, combined with the file's tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from engine.config import EngineConfig, TierConfig
from engine.errors import ModelError
from gateway.backends.pool.config import PoolConfig
from gateway.cli.model_tables import ModelTable, model_tables, place_of
from gateway.cli.settings import config_path, in_file
from gateway.config import DEFAULT_MODEL

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Model:
    """`source` is its hub id or folder."""

    name: str
    source: str
    table: ModelTable | None = None

    def settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """`shared` with the table's values, which outrank the rest of the file but no flag or variable."""
        own = {key: value for key, value in (self.table or ModelTable()).settings.items() if key in shared}
        # These two depend on each other, so a table that sets one does not inherit the other against it.
        implied: dict[str, Any] = {}
        if own.get("speculative", "draft") != "draft" and not _outranks_file("speculative"):
            implied["draft_model"] = None
        if "draft_model" in own:
            implied["speculative"] = None
        for key in own:
            if _outranks_file(key) and own[key] != shared[key]:
                click.echo(f"Note: {place_of(self.name)}: {key} gives way to {_as_given(key)}.", err=True)
        return {**shared, **{key: one for key, one in (implied | own).items() if not _outranks_file(key)}}


def served_models(sources: Sequence[str], names: Sequence[str]) -> list[Model]:
    """Those of `--model` and `--served-model-name`, and then those that only have a table."""
    return _combined(sources, names, outranks_tables=_outranks_file("model"))


def models_in_file() -> list[Model]:
    return _combined(in_file("model", []), in_file("served_model_name", []), outranks_tables=False)


def one_model(wanted: Sequence[str]) -> Model:
    """For a command that runs a single model. Its `--model` may be a name or an alias from the file."""
    found = known = models_in_file()
    if _outranks_file("model"):
        if len(wanted) > 1:
            raise click.UsageError("this takes one model at a time; name it with --model")
        named = [one for one in known if wanted[0] in (one.name, *(one.table.aliases if one.table else ()))]
        found = named or [one for one in known if one.source == wanted[0]] or [Model(wanted[0], wanted[0])]
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise click.UsageError(f"this takes one model at a time; name one of these with --model: {names}")
    return found[0] if found else Model(DEFAULT_MODEL, DEFAULT_MODEL)


def engine_configs(
    models: Sequence[Model], shared: Mapping[str, Any], data_dir: Path, *, on_cluster: bool
) -> tuple[dict[str, EngineConfig], dict[str, PoolConfig]]:
    configs, pools = {}, {}
    for model, share in zip(models, _memory_shares(models, on_cluster=on_cluster), strict=True):
        settings = model.settings(shared)
        pools[model.name] = PoolConfig(**{one.name: settings.pop(one.name) for one in fields(PoolConfig)})
        settings["weights_dir"] = settings["weights_dir"] or str(data_dir / "weights")
        tiers = TierConfig(
            ram_tokens=settings.pop("ram_cache_tokens"), disk_tokens=settings.pop("disk_cache_tokens")
        )
        try:
            configs[model.name] = EngineConfig(
                model=model.source, tiers=tiers, memory_share=share, **settings
            )
        except ModelError as error:
            place = place_of(model.name) if model.table else f"model {model.name!r}"
            raise click.ClickException(f"{place}: {error}") from error
    return configs, pools


def _combined(sources: Sequence[str], names: Sequence[str], *, outranks_tables: bool) -> list[Model]:
    if names and len(names) != len(sources):
        raise click.UsageError("give --served-model-name once for each --model, or not at all")
    if len(set(names or sources)) != len(sources):
        raise click.UsageError("two models have the same name; tell them apart with --served-model-name")
    tables, named = model_tables(), dict(zip(names, sources, strict=False))
    models = []
    for name in dict.fromkeys([*(names or sources), *tables]):
        own = tables[name].model if name in tables else None
        if own and named.get(name, own) != own:
            if not outranks_tables:
                raise click.ClickException(
                    f"{place_of(name)}: model is {own!r} here and {named[name]!r} above the tables; keep one"
                )
            click.echo(f"Note: {place_of(name)}: model gives way to {_as_given('model')}.", err=True)
        models.append(Model(name, named.get(name) or own or name, tables.get(name)))
    return models


def _memory_shares(models: Sequence[Model], *, on_cluster: bool) -> list[float]:
    """Those that ask for none split evenly what the others leave. A cluster has further devices."""
    asked = [model.table.memory_share if model.table else None for model in models]
    left, others = 1 - math.fsum(filter(None, asked)), asked.count(None)
    if not (left < -_ROUNDING or (others and left < _ROUNDING)):
        return [share or left / others for share in asked]
    if on_cluster:
        return [share or 1.0 for share in asked]
    shares = ", ".join(f"{one.name!r} {share}" for one, share in zip(models, asked, strict=True) if share)
    problem = "is more than 1" if left < -_ROUNDING else f"leaves {models[asked.index(None)].name!r} none"
    raise click.ClickException(f"{config_path()}: the sum of memory_share {problem}: {shares}")


def _outranks_file(key: str) -> bool:
    source = click.get_current_context().get_parameter_source(key)
    return source in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


def _as_given(key: str) -> str:
    is_flag = click.get_current_context().get_parameter_source(key) is ParameterSource.COMMANDLINE
    return f"--{key.replace('_', '-')}" if is_flag else f"SALTGATE_{key.upper()}"
