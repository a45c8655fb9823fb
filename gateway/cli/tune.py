import asyncio
import os
import secrets
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import tomlkit
from click.core import ParameterSource

from saltgate.engine.config import WITH_DRAFT_MODEL
from saltgate.engine.errors import ModelError
from saltgate.gateway.cli.engines import engine_settings
from saltgate.gateway.cli.files import check_folder_of, writing
from saltgate.gateway.cli.models import ConfiguredModel, models_in_file, one_model, one_model_setting
from saltgate.gateway.cli.settings import config_option, config_path, config_text, data_dir_setting
from saltgate.gateway.cli.traffic import LoadOptions, traffic_options

if TYPE_CHECKING:
    from saltgate.gateway.bench.report import BenchReport
    from saltgate.gateway.bench.tuning import Settings, Trial

_TUNED = "quantization", "speculative", "max_num_batched_tokens", "per_token_target_ms", "max_num_seqs"


@click.command(context_settings={"show_default": True})
@one_model_setting
@traffic_options
@click.option("--try", "tries", multiple=True, metavar="SETTING=A,B", help="Other values to try. Repeatable.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    show_default="the file of --config, or saltgate.toml",
    help="Gets the best settings. All else in it stays.",
)
@engine_settings
@data_dir_setting
@config_option
def tune(
    model: tuple[str, ...], tries: tuple[str, ...], output: Path | None, data_dir: Path, **options: Any
) -> None:
    """Try engine settings on a sample of traffic, and write those with the best goodput.

    Each trial starts a server of its own, so nothing else should be running. A setting that is given as
    a flag is held as it is.
    """
    from saltgate.gateway.bench.tuning import TrialError, best_of  # it loads an HTTP client

    tuned = one_model(model)
    load = LoadOptions.take_from(options)
    # Without seeds each trial would have replies of other lengths, and the shortest would win.
    load = replace(load, bodies=[{"seed": number} | body for number, body in enumerate(load.bodies)])
    output = output or config_path()
    document = tomlkit.parse(config_text(output) if output.exists() else "")
    check_folder_of(output)
    section = _section_for(tuned, document, output)
    start = _starting_point(tuned.settings(options) | {"model": tuned.source}, data_dir)
    candidates = _candidates(start, load, tries)
    try:
        first = _measure(start, load)
    except TrialError as error:
        raise click.ClickException(str(error)) from error
    if not first.report.completed:
        raise click.ClickException(f"every request failed: {next(iter(first.report.errors))}")

    def measure(settings: "Settings") -> "BenchReport | None":
        try:
            return _measure(settings, load).report
        except TrialError as error:
            click.echo(f"  It cannot start: {error}")
            return None

    best = best_of(first, candidates, measure)
    chosen = {name: value for name in _TUNED if (value := best.settings[name]) is not None}
    if chosen.get("speculative", "draft") in WITH_DRAFT_MODEL and start["draft_model"]:
        chosen["draft_model"] = start["draft_model"]
    _update(section, chosen)
    _write(output, document)
    click.echo(f"\nBest: {_describe(best.settings)}\n" + "\n".join(best.report.lines()))
    if not best.report.within_targets:
        click.echo("No request met the targets, so these are the settings with the most throughput.")
    click.echo(f"Goodput was {first.report.goodput:,.2f} at the start. The settings are in {output}.")


def _starting_point(settings: dict[str, Any], data_dir: Path) -> dict[str, Any]:
    """The first trial's settings. Paths are made absolute, since a trial runs in a folder of its own."""
    folders = {"weights_dir": Path(settings["weights_dir"] or data_dir / "weights").expanduser().resolve()}
    for name in ("model", "draft_model"):
        if settings[name] and Path(settings[name]).is_dir():
            folders[name] = Path(settings[name]).resolve()
    return settings | {name: str(folder) for name, folder in folders.items()}


def _candidates(
    start: dict[str, Any], load: LoadOptions, tries: Sequence[str]
) -> dict[str, Sequence[object]]:
    """The values to try for each setting. int4 must be asked for: goodput does not see its lost accuracy."""
    context, most = click.get_current_context(), min(load.concurrency, len(load.bodies))
    usual: dict[str, Sequence[object]] = {
        "quantization": ["int8", "none"],
        "speculative": ["off", "suffix", *_with_draft_model(start["draft_model"])],
        "max_num_batched_tokens": [64, 1024],
        "per_token_target_ms": [max(1, round(load.per_token_target))],
        "max_num_seqs": [count for count in (most // 2, most // 4) if count]
        + [most] * (most > start["max_num_seqs"]),
    }
    candidates = {
        name: values
        for name, values in usual.items()
        if context.get_parameter_source(name) is not ParameterSource.COMMANDLINE
    }
    for name, _, texts in (one.partition("=") for one in tries):
        if (name := name.strip().lstrip("-").replace("-", "_")) not in _TUNED or not texts:
            raise click.BadParameter(
                f"give one of {', '.join(_TUNED)}, then = and its values", param_hint="--try"
            )
        [option] = (one for one in context.command.params if one.name == name)
        candidates[name] = [option.type.convert(text.strip(), option, context) for text in texts.split(",")]
    return candidates


def _with_draft_model(draft_model: str | None) -> list[str]:
    from saltgate.engine.models.heads.published import speculation_with

    try:
        return [speculation_with(draft_model)] if draft_model else []
    except ModelError as error:
        raise click.ClickException(str(error)) from error


def _measure(settings: "Settings", load: LoadOptions) -> "Trial":
    from saltgate.gateway.bench.load import run_load
    from saltgate.gateway.bench.tuning import Trial, trial_server

    click.echo(f"Trying {_describe(settings)}")
    drafts = settings["speculative"] in (None, *WITH_DRAFT_MODEL)
    with trial_server(settings if drafts else {**settings, "draft_model": None}) as (target, choices):
        asyncio.run(run_load(target, [load.bodies[0] | {"cache_salt": secrets.token_hex()}], concurrency=1))
        _, report = load.run(target)
    click.echo(
        f"  Goodput {report.goodput:,.2f} requests a second: "
        f"{report.within_targets} of {len(load.bodies)} in time, "
        f"{report.output_tokens_per_second:,.1f} output tokens a second"
    )
    return Trial({**settings, **choices}, report)


def _describe(settings: "Settings") -> str:
    return ", ".join(f"{name} {settings[name]}" for name in _TUNED if settings[name] is not None)


def _section_for(
    model: ConfiguredModel, document: tomlkit.TOMLDocument, path: Path
) -> MutableMapping[str, Any]:
    """Where the model's settings go: its own table, unless it has none and is the file's only model."""
    known = models_in_file()
    tables = document.get("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise click.ClickException(f'{path}: give each model a table under models, as in [models."my-model"]')
    if model.name not in tables:
        if model not in known and tables:
            raise click.ClickException(
                f"{path} has tables for other models than {model.name!r}; "
                f'add [models."{model.name}"] to it, or choose another --output'
            )
        if not (tables or model.table or (model in known and len(known) > 1)):
            return document
        table = {"model": model.source} if model.source != model.name else {}
        document.setdefault("models", tomlkit.table(is_super_table=True))[model.name] = table
    section: MutableMapping[str, Any] = document.get("models", {})[model.name]
    return section


def _update(section: MutableMapping[str, Any], chosen: dict[str, object]) -> None:
    spellings = {key.replace("-", "_"): key for key in section}
    for name in (*_TUNED, "draft_model"):
        if name in chosen:
            section[spellings.get(name, name)] = chosen[name]
        elif name in spellings:
            del section[spellings[name]]


def _write(path: Path, document: tomlkit.TOMLDocument) -> None:
    mode = path.stat().st_mode if path.exists() else None  # it may hold secrets
    with writing(path) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode & 0o777)
        file.write(tomlkit.dumps(document).encode())
