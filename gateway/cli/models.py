"""Which models run, and how: `--model` and the shared settings, combined with the file's tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import replace

from saltgate.billing.models.schemas import EngineMember, ModelDefinition
from saltgate.engine.checkpoints.checkpoint import without_revision
from saltgate.engine.config import WITH_DRAFT_MODEL, EngineConfig, TierConfig
from saltgate.engine.errors import ModelError
from saltgate.gateway.cli.engines import DEFAULTS
from saltgate.gateway.cli.model_tables import ModelTable, check_links, checked_name, model_tables, place_of
from saltgate.gateway.cli.settings import config_path, in_file, setting
from saltgate.gateway.config import DEFAULT_MODEL, PoolConfig

_ROUNDING = 1e-9

one_model_setting = setting(
    "--model",
    multiple=True,
    help="A hub id, a folder, or a name in saltgate.toml.",
    show_default=f"the file's, or {DEFAULT_MODEL}",
)


@dataclass(frozen=True)
class ConfiguredModel:
    """A model that the settings name: its served name, its hub id or folder, and its table in the file."""

    name: str
    source: str
    table: ModelTable | None = None

    def settings(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """`shared` with the table's values, which outrank the rest of the file but no flag or variable."""
        own = {key: value for key, value in (self.table or ModelTable()).settings.items() if key in shared}
        # These two depend on each other, so a table that sets one does not inherit the other against it.
        implied: dict[str, Any] = {}
        if own.get("speculative", "draft") not in WITH_DRAFT_MODEL and not _outranks_file("speculative"):
            implied["draft_model"] = None
        if "draft_model" in own:
            implied["speculative"] = None
        for key in own:
            if _outranks_file(key) and own[key] != shared[key]:
                click.echo(f"Note: {place_of(self.name)}: {key} gives way to {_as_given(key)}.", err=True)
        return {**shared, **{key: one for key, one in (implied | own).items() if not _outranks_file(key)}}


def served_models(sources: Sequence[str], names: Sequence[str]) -> list[ConfiguredModel]:
    """The models of `--model` and `--served-model-name`, and then those that only have a table."""
    return _combined(sources, names, outranks_tables=_outranks_file("model"))


def models_in_file() -> list[ConfiguredModel]:
    return _combined(in_file("model", []), in_file("served_model_name", []), outranks_tables=False)


def one_model(wanted: Sequence[str]) -> ConfiguredModel:
    """The model of a command that runs just one. Its `--model` may be a name or an alias from the file."""
    found = known = models_in_file()
    if _outranks_file("model"):
        if len(wanted) > 1:
            raise click.UsageError("this takes one model at a time; name it with --model")
        named = [one for one in known if wanted[0] in (one.name, *(one.table.aliases if one.table else ()))]
        by_source = [one for one in known if one.source == wanted[0]]
        found = named or by_source or [ConfiguredModel(wanted[0], wanted[0])]
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise click.UsageError(f"this takes one model at a time; name one of these with --model: {names}")
    return found[0] if found else ConfiguredModel(DEFAULT_MODEL, DEFAULT_MODEL)


def engine_configs(
    models: Sequence[ConfiguredModel], shared: Mapping[str, Any], data_dir: Path, *, on_cluster: bool
) -> tuple[dict[str, EngineConfig], dict[str, PoolConfig]]:
    configs, pools = {}, {}
    for model, share in zip(models, _memory_shares(models, on_cluster=on_cluster), strict=True):
        settings = model.settings(shared)
        pools[model.name] = PoolConfig(**{one.name: settings.pop(one.name) for one in fields(PoolConfig)})
        try:
            configs[model.name] = engine_config_of(model.source, settings, data_dir, memory_share=share)
        except ModelError as error:
            place = place_of(model.name) if model.table else f"model {model.name!r}"
            raise click.ClickException(f"{place}: {error}") from error
    return configs, pools


def engine_config_of(source: str, settings: Mapping[str, Any], data_dir: Path, **more: Any) -> EngineConfig:
    own = {key: value for key, value in settings.items() if key in EngineConfig.__struct_fields__}
    own["weights_dir"] = own["weights_dir"] or str(data_dir / "weights")
    tiers = TierConfig(ram_tokens=settings["ram_cache_tokens"], disk_tokens=settings["disk_cache_tokens"])
    return EngineConfig(model=source, tiers=tiers, **own, **more)


def engine_defaults(shared: Mapping[str, Any], data_dir: Path) -> EngineConfig:
    """What the engine of a model in the database runs with, where its own settings are silent.

    Not with the server's block size, since a restart with another would end the model's leases.
    """
    speculative = None if shared["speculative"] in WITH_DRAFT_MODEL else shared["speculative"]
    own = {"draft_model": None, "speculative": speculative, "block_size": DEFAULTS.block_size}
    return engine_config_of(DEFAULT_MODEL, {**shared, **own}, data_dir)


def fixed_models(
    models: Sequence[ConfiguredModel],
    engines: Mapping[str, EngineConfig],
    upstreams: Mapping[str, ModelDefinition],
) -> dict[str, ModelDefinition]:
    """All the models of the settings. An engine and upstreams with one name are a pool, the engine first."""
    fixed = {}
    for one in models:
        table, shared = one.table or ModelTable(), upstreams.get(one.name, ModelDefinition(one.name))
        fixed[one.name] = replace(
            shared,
            source=one.source,
            engine=EngineMember(max_requests=engines[one.name].max_num_seqs if shared.upstreams else None),
            aliases=[*table.aliases, *shared.aliases],
            fallbacks=[*table.fallbacks, *shared.fallbacks],
        )
    fixed |= {name: one for name, one in upstreams.items() if name not in fixed}
    for name in fixed:
        checked_name(name, "the served name")
    check_links(fixed)
    return fixed


def _combined(
    sources: Sequence[str], names: Sequence[str], *, outranks_tables: bool
) -> list[ConfiguredModel]:
    if names and len(names) != len(sources):
        raise click.UsageError("give --served-model-name once for each --model, or not at all")
    served = names or [without_revision(source) for source in sources]
    if len(set(served)) != len(sources):
        raise click.UsageError("two models have the same name; tell them apart with --served-model-name")
    named = {name: source for name, source in zip(served, sources, strict=True) if names or source != name}
    tables, models = model_tables(), []
    for name in dict.fromkeys([*served, *tables]):
        own = tables[name].model if name in tables else None
        if own and named.get(name, own) != own:
            if not outranks_tables:
                raise click.ClickException(
                    f"{place_of(name)}: model is {own!r} here and {named[name]!r} above the tables; keep one"
                )
            click.echo(f"Note: {place_of(name)}: model gives way to {_as_given('model')}.", err=True)
        models.append(ConfiguredModel(name, named.get(name) or own or name, tables.get(name)))
    return models


def _memory_shares(models: Sequence[ConfiguredModel], *, on_cluster: bool) -> list[float]:
    """Each model's share of memory. Those that ask for none split the rest; on a cluster it may exceed 1."""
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
