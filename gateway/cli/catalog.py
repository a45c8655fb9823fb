"""`saltgate models`: the models in the database."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import reports
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition
from saltgate.billing.models.upstreams import ENGINE
from saltgate.engine.config import EngineConfig
from saltgate.gateway.cli.jobs import cli_actor, database_command, database_report, every_page
from saltgate.gateway.cli.options import api_time
from saltgate.gateway.cli.settings import cipher_of, together
from saltgate.gateway.config import DEFAULT_MODEL
from saltgate.gateway.models.editor import ModelEditor
from saltgate.gateway.validation import validated

_OFF = "none"
_LISTS = {"tiers", "pass_fields", "features", "datacenters"}

_name = click.argument("name")
_force = click.option(
    "--force",
    is_flag=True,
    help="Even if no member would work, leases would be lost, or vectors could change.",
)
_api_key = click.option("--api-key-env", metavar=f"VARIABLE|{_OFF}", help="Has the upstream's key.")
_model_options = together(
    click.option("--source", help="A hub id or a folder, for an engine."),
    click.option(
        "--setting",
        multiple=True,
        metavar="KEY=VALUE",
        help="Of the engine, as in saltgate.toml. Repeatable.",
    ),
    click.option("--aliases", metavar=f"NAME,...|{_OFF}", help="Its other names."),
    click.option("--fallbacks", metavar=f"NAME,...|{_OFF}", help="The models that take what no member can."),
    click.option("--listing", multiple=True, metavar="KEY=VALUE", help="For the list of models. Repeatable."),
)
_member_options = together(
    _api_key,
    click.option(
        "--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Such as weight=2 or model=x. Repeatable."
    ),
)


def _editing(work: Callable[..., Awaitable[object]]) -> Callable[..., None]:
    """Make a command of `work(editor, **arguments)`."""

    @functools.wraps(work)
    async def with_editor(database: Database, **arguments: Any) -> object:
        cipher = cipher_of(click.get_current_context().params["data_dir"])
        return await work(
            ModelEditor(database, database.write, cipher, EngineConfig(model=DEFAULT_MODEL)), **arguments
        )

    return database_command(with_editor)


@click.group()
def models() -> None:
    """Add, change and retire models. Running servers follow within a second. "none" removes a value."""


@models.command("list")
@database_report
async def list_models(tx: Transaction) -> list[Model]:
    """List the models, and their members as a server last saw them."""
    return await every_page(functools.partial(reports.list_models, tx))


@models.command()
@_name
@database_report
async def show(tx: Transaction, name: str) -> Model:
    """Show one model."""
    return await reports.get_model(tx, name)


@models.command()
@_name
@_model_options
@click.option("--upstream", multiple=True, metavar="URL", help="An OpenAI-compatible server. Repeatable.")
@click.option("--upstream-model", help="The upstreams' own name for it.  [default: NAME]")
@_api_key
@_editing
async def add(
    editor: ModelEditor,
    name: str,
    upstream: tuple[str, ...],
    upstream_model: str | None,
    api_key_env: str | None,
    **options: Any,
) -> Model:
    """Add a model with an engine, with upstreams, or with both."""
    shared = _key_in(api_key_env) | ({"model": upstream_model} if upstream_model else {})
    if shared and not upstream:
        raise click.UsageError("--upstream-model and --api-key-env are for an --upstream")
    fields = _fields(ModelDefinition(name), **options) | {
        "upstreams": [{"url": url} | shared for url in upstream]
    }
    return await editor.create(cli_actor(), validated(ModelDefinition, fields | {"name": name}, strict=False))


@models.command()
@_name
@_model_options
@_force
@_editing
async def update(editor: ModelEditor, name: str, force: bool, **options: Any) -> Model:
    """Change a model. A new source or setting loads beside the old engine, and then takes over."""
    return await editor.change(cli_actor(), name, lambda now: _change(_fields(now, **options)), force=force)


@models.command()
@_name
@click.argument("member", required=False)
@_editing
async def drain(editor: ModelEditor, name: str, member: str | None) -> Model:
    """Give a model, or one member of it, no new requests."""
    return await editor.change(cli_actor(), name, lambda now: _member_change(now, member, {"draining": True}))


@models.command()
@_name
@click.argument("member", required=False)
@_editing
async def resume(editor: ModelEditor, name: str, member: str | None) -> Model:
    """Give a drained model or member requests again."""
    return await editor.change(
        cli_actor(), name, lambda now: _member_change(now, member, {"draining": False})
    )


@models.command()
@_name
@click.option("--at", metavar=f"TIME|{_OFF}", help="Or a date, in the billing time zone.  [default: now]")
@click.option("--successor", help="The model that its requests then go to, at that one's price.")
@_force
@_editing
async def retire(editor: ModelEditor, name: str, at: str | None, successor: str | None, force: bool) -> Model:
    """Stop serving a model from a date, which the list of models shows until then."""
    async with editor.database.read() as tx:
        date = None if _is_off(at) else await api_time(tx, "at", at) or tx.now
    return await editor.change(
        cli_actor(), name, _change({"retires_at": date, "successor": successor}), force=force
    )


@models.command()
@_name
@_force
@_editing
async def delete(editor: ModelEditor, name: str, force: bool) -> None:
    """Remove a model. Its records, prices and costs stay."""
    await editor.delete(cli_actor(), name, force=force)


@models.command("add-upstream")
@_name
@click.argument("url")
@_member_options
@_force
@_editing
async def add_upstream(
    editor: ModelEditor, name: str, url: str, api_key_env: str | None, pairs: tuple[str, ...], force: bool
) -> Model:
    """Add a member to a model."""
    new = (
        {key: one for key, one in _pairs(pairs).items() if one is not None}
        | {"url": url}
        | _key_in(api_key_env)
    )
    return await editor.change(
        cli_actor(), name, lambda now: _change({"upstreams": [*_plain(now.upstreams), new]}), force=force
    )


@models.command("update-member")
@_name
@click.argument("member")
@_member_options
@_force
@_editing
async def update_member(
    editor: ModelEditor, name: str, member: str, api_key_env: str | None, pairs: tuple[str, ...], force: bool
) -> Model:
    """Change an upstream of a model, or the place of its member "engine" in the pool."""
    fields = _pairs(pairs) | _key_in(api_key_env)
    return await editor.change(
        cli_actor(), name, lambda now: _member_change(now, member, fields), force=force
    )


@models.command("remove-member")
@_name
@click.argument("member")
@_force
@_editing
async def remove_member(editor: ModelEditor, name: str, member: str, force: bool) -> Model:
    """Take a member out of a model. The requests that it has go on to their end."""

    def without(now: ModelDefinition) -> ModelChange:
        _check_has(now, member)
        if member == ENGINE:
            return ModelChange(source=None)
        return ModelChange(upstreams=[one for one in now.upstreams if one.name != member])

    return await editor.change(cli_actor(), name, without, force=force)


def _fields(
    now: ModelDefinition,
    source: str | None,
    setting: Sequence[str],
    listing: Sequence[str],
    **lists: str | None,
) -> dict[str, Any]:
    fields: dict[str, Any] = {key: _names_in(text) for key, text in lists.items() if text is not None}
    if source is not None:
        whole = str(Path(source).absolute()) if source and Path(source).is_dir() else source  # for the server
        fields["source"] = None if _is_off(source) else whole
    for key, pairs in (("settings", setting), ("listing", listing)):
        if pairs:
            merged = _plain(getattr(now, key)) | _pairs(pairs)
            fields[key] = {name: value for name, value in merged.items() if value is not None}
    return fields


def _member_change(now: ModelDefinition, member: str | None, fields: dict[str, Any]) -> ModelChange:
    if member is None:
        return _change(fields)
    _check_has(now, member)
    if member == ENGINE:
        return _change({"engine": _plain(now.engine) | fields})
    return _change(
        {"upstreams": [one | fields if one["name"] == member else one for one in _plain(now.upstreams)]}
    )


def _check_has(model: ModelDefinition, member: str) -> None:
    if member not in model.member_names:
        raise NotFoundError(
            f"{model.name!r} has no member {member!r}. It has {', '.join(model.member_names)}."
        )


def _change(fields: Mapping[str, object]) -> ModelChange:
    return validated(ModelChange, fields, strict=False, keep_nulls=True)


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value)


def _pairs(pairs: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pair in pairs:
        key, has_value, text = (part.strip() for part in pair.partition("="))
        if not (key and has_value):
            raise click.UsageError("give each value as KEY=VALUE")
        if (key := key.replace("-", "_")) == "api_key":
            raise click.UsageError("others can read a command line, so give the key with --api-key-env")
        is_a_word = key in ("quantization", "cache_isolation")  # for which "none" is a choice
        values[key] = (
            _names_in(text)
            if key in _LISTS
            else None
            if not text or (_is_off(text) and not is_a_word)
            else text
        )
    return values


def _names_in(text: str) -> list[str]:
    return [] if _is_off(text) else [name.strip() for name in text.split(",") if name.strip()]


def _key_in(variable: str | None) -> dict[str, str | None]:
    if variable is None or _is_off(variable):
        return {} if variable is None else {"api_key": None}
    if not (key := os.environ.get(variable, "").strip()):
        raise click.UsageError(
            "--api-key-env takes the name of a variable that has the key, and that one is not set"
        )
    return {"api_key": key}


def _is_off(text: str | None) -> bool:
    return text is not None and text.strip().lower() == _OFF
