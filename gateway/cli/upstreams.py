"""The settings of upstreams, from flags and from the tables of saltgate.toml."""

from collections.abc import Sequence
from typing import Any, get_args

import click

from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.upstreams import Isolation, KindName, UpstreamConfig, checked_upstreams
from saltgate.billing.prices.offers import ModelKind
from saltgate.gateway.cli.model_tables import checked_names
from saltgate.gateway.cli.settings import config_path, in_file
from saltgate.gateway.errors import ApiError
from saltgate.gateway.validation import validated

_OF_THE_MODEL = "aliases", "fallbacks"


def upstream_models(pairs: Sequence[str]) -> dict[str, ModelDefinition]:
    """The models of `--upstream NAME=URL` and of the file's tables. A name that is repeated is a pool."""
    urls: dict[str, list[str]] = {}
    for pair in pairs:
        name, _, url = (part.strip() for part in pair.partition("="))
        if not name or not url or "://" in name:
            raise click.UsageError("--upstream takes NAME=URL, such as big=http://127.0.0.1:8001/v1")
        if url in urls.setdefault(name, []):
            raise click.UsageError(f"--upstream gives {name!r} the same URL twice")
        urls[name].append(url)
    tables = in_file("upstreams", {})
    return {name: _model(name, tables.get(name, {}), urls.get(name, [])) for name in urls | tables}


def _model(name: str, given: Any, urls: list[str]) -> ModelDefinition:
    """A flag's URL outranks a table's. With several flags, the table is for each of them."""
    tables = given if isinstance(given, list) else [given]
    if not tables or any(
        not isinstance(one, dict) or any(isinstance(value, dict) for value in one.values()) for one in tables
    ):
        raise click.ClickException(
            f'the upstream {name!r} needs a table with its name in quotes, as in [upstreams."llama-3.3"]'
        )
    place = f"{config_path()}, upstream {name!r}"
    if urls and len(tables) > 1:
        raise click.ClickException(
            f"{place}: it has several tables, so give their URLs there, not in --upstream"
        )
    aliases, fallbacks = (
        [one for table in tables for one in checked_names(table.get(key, []), place, key)]
        for key in _OF_THE_MODEL
    )
    members = [_config(name, table) for table in [tables[0] | {"url": url} for url in urls] or tables]
    return ModelDefinition(
        name, upstreams=checked_upstreams(name, members), aliases=aliases, fallbacks=fallbacks
    )


def _config(name: str, table: dict[str, Any]) -> UpstreamConfig:
    fields = {key.replace("-", "_"): value for key, value in table.items() if key not in _OF_THE_MODEL}
    try:
        return validated(UpstreamConfig, fields)
    except ApiError as error:
        words = get_args(
            {"kind": KindName, "model_kind": ModelKind, "cache_isolation": Isolation}.get(str(error.param))
        )
        raise click.ClickException(
            f"the upstream {name!r}: {error}" + (f" It takes {', '.join(words)}." if words else "")
        ) from error
