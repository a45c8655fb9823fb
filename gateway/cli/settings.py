"""Each setting is a flag, a SALTGATE_* variable and a key in saltgate.toml, in that order of precedence."""

import difflib
import os
import tomllib
from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
import platformdirs

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.text import decode_text
from saltgate.gateway.embedded import embedded_database_url

Command = TypeVar("Command", bound=Callable[..., Any])

CONFIG_VERSION = 1
SECRETS = {"admin_key", "stripe_key", "stripe_webhook_secret", "alert_secret", "encryption_key"}

RECORD_DAYS = click.IntRange(1, 36_500)

_DEFAULT_CONFIG = Path("saltgate.toml")
_SYNTAX_HINTS = {"end of a table declaration": 'put the name in quotes, as in [models."org/my-model"]'}


class Setting(click.Option):
    def __init__(self, declarations: list[str], **options: Any) -> None:
        variable = "SALTGATE_" + declarations[0].removeprefix("--").replace("-", "_").upper()
        super().__init__(declarations, envvar=variable, show_envvar=True, **{"show_default": True, **options})

    def value_from_envvar(self, ctx: click.Context) -> Any:
        # Commas, where click would split at spaces, which the names of folders may have.
        value = self.resolve_envvar_value(ctx)
        return [part.strip() for part in value.split(",")] if value and self.multiple else value


def setting(flag: str, **options: Any) -> Callable[[Command], Command]:
    return click.option(flag, cls=Setting, **options)


def choice_of(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal))


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator. The help lists them in this order."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def resolve_database_url(database_url: str | None, data_dir: Path) -> str:
    return database_url or embedded_database_url(data_dir)


def given_secret(name: str) -> str | None:
    """A secret from its variable or the file. It has no flag, because others can read a command line."""
    configured = click.get_current_context().meta.get(name, "")
    return (os.environ.get(f"SALTGATE_{name.upper()}") or configured).strip() or None


def cipher_of(data_dir: Path) -> Cipher:
    return Cipher(data_dir, given_secret("encryption_key"))


def config_path() -> Path:
    """The config file that was read, or else the one that would have been."""
    return Path(click.get_current_context().meta.get("config_path", _DEFAULT_CONFIG))


def in_file(key: str, default: Any) -> Any:
    """The file's tables, or its list for a repeatable flag, even where a flag outranks that."""
    return click.get_current_context().meta.get(key, default)


def known_settings() -> dict[str, Setting]:
    """All the settings of `saltgate serve`, by their keys in the file."""
    root = click.get_current_context().find_root().command
    assert isinstance(root, click.Group)
    return {str(one.name): one for one in root.commands["serve"].params if isinstance(one, Setting)}


def did_you_mean(key: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(key.lower(), known, n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def _has_default_config() -> bool:
    try:
        return _DEFAULT_CONFIG.is_file()
    except OSError as error:
        message = f"cannot look for {_DEFAULT_CONFIG} here: {error.strerror}; change folder, or give --config"
        raise click.ClickException(message) from error


def _load_config(ctx: click.Context, _option: click.Parameter, path: Path | None) -> None:
    if path is None and not _has_default_config():
        return
    path = ctx.meta["config_path"] = path or _DEFAULT_CONFIG
    values = {key.replace("-", "_"): value for key, value in tomllib.loads(config_text(path)).items()}
    if (version := values.pop("version", CONFIG_VERSION)) not in (CONFIG_VERSION, str(CONFIG_VERSION)):
        raise click.ClickException(f"{path} has version {version!r}, but this release reads {CONFIG_VERSION}")
    for name in values.keys() & SECRETS:
        ctx.meta[name] = as_text(path, name, values.pop(name))
    # Tables, by served name. The singular is an easy slip, and cannot be mistaken for the flag's list.
    for key in ("upstreams", "upstream") if isinstance(values.get("upstream"), dict) else ("upstreams",):
        if not isinstance(tables := values.pop(key, {}), dict):
            raise click.ClickException(f'{path}: give each upstream a table, such as [upstreams."my-model"]')
        ctx.meta["upstreams"] = ctx.meta.get("upstreams", {}) | tables
    ctx.meta["models"] = values.pop("models", {})
    if not isinstance(ctx.meta["models"], dict) or isinstance(values.get("model"), dict):
        raise click.ClickException(f'{path}: give each model a table under models, as in [models."my-model"]')

    known = known_settings()
    own = {option.name for option in ctx.command.params if isinstance(option, Setting)}
    ctx.default_map = {}
    for key, value in values.items():
        if key not in known:
            hint = did_you_mean(key, [*known, *SECRETS, "models", "upstreams"])
            if key in ("aliases", "memory_share"):
                hint = '; it belongs in a model\'s table, such as [models."my-model"]'
            raise click.ClickException(f"{path} has an unknown setting {key!r}{hint}")
        if known[key].multiple:
            several = value if isinstance(value, list) else [value]
            ctx.meta[key] = [as_text(path, key, one) for one in several]
        if key in own:
            ctx.default_map[key] = ctx.meta[key] if known[key].multiple else as_text(path, key, value)


def as_text(place: Path | str, key: str, value: object) -> str:
    """A value from the file as it would be typed after its flag, so that the same checks apply."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        given = "" if key in SECRETS or key.endswith("_url") else f", not {value!r}"
        raise click.ClickException(f"{place}: {key} must be a string or a number{given}")
    if value == "":
        raise click.ClickException(f"{place}: {key} is empty; give it a value, or leave it out")
    return str(value)


def config_text(path: Path) -> str:
    """The text of a config file. Raises `ClickException` unless it can be read and is TOML."""
    try:
        tomllib.loads(text := decode_text(path.read_bytes()))
        return text
    except (OSError, ValueError, InvalidInputError) as error:
        hint = next((f"; {one}" for words, one in _SYNTAX_HINTS.items() if words in str(error)), "")
        raise click.ClickException(f"cannot read {path}: {error}{hint}") from error


config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    envvar="SALTGATE_CONFIG",
    show_envvar=True,
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A TOML file of settings.  [default: ./saltgate.toml, if it exists]",
)
data_dir_setting = setting(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=platformdirs.user_data_path("saltgate"),
    help="Holds the embedded database, the spool, the cache and quantized weights.",
)
# The settings of every command that uses the database.
store_settings = together(
    config_option,
    data_dir_setting,
    setting(
        "--database-url", help="A postgresql:// or sqlite:/// URL.", show_default="SQLite in the data folder"
    ),
)
