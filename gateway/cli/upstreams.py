"""The settings of upstreams, from flags and from the tables of saltgate.toml."""

from collections.abc import Sequence
from typing import get_args

import click

from saltgate.billing.models.upstreams import Isolation, KindName, UpstreamConfig, checked_upstreams
from saltgate.gateway.cli.model_tables import checked_aliases
from saltgate.gateway.cli.settings import config_path, in_file
from saltgate.gateway.errors import ApiError
from saltgate.gateway.validation import validated


def upstream_configs(pairs: Sequence[str]) -> dict[str, UpstreamConfig]:
    """The upstreams of `--upstream NAME=URL` and of the file's tables. A flag's URL outranks a table's."""
    urls: dict[str, str] = {}
    for pair in pairs:
        name, _, url = (part.strip() for part in pair.partition("="))
        if not name or not url or "://" in name:
            raise click.UsageError("--upstream takes NAME=URL, such as big=http://127.0.0.1:8001/v1")
        if name in urls:
            raise click.UsageError(f"--upstream gives the name {name!r} twice")
        urls[name] = url
    tables = in_file("upstreams", {})
    return {name: _config(name, tables.get(name, {}), urls.get(name)) for name in urls | tables}


def upstream_aliases() -> dict[str, tuple[str, ...]]:
    """The aliases of each upstream. Call `upstream_configs` first, which checks that each has a table."""
    return {
        name: checked_aliases(table.get("aliases", []), f"{config_path()}, upstream {name!r}")
        for name, table in in_file("upstreams", {}).items()
    }


def _config(name: str, table: object, url: str | None) -> UpstreamConfig:
    what = f"the upstream {name!r}"
    if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
        raise click.ClickException(
            f'{what} needs a table with its name in quotes, as in [upstreams."llama-3.3"]'
        )
    fields = {key.replace("-", "_"): value for key, value in table.items() if key != "aliases"}
    try:
        config = validated(UpstreamConfig, {"model": name} | fields | ({"url": url} if url else {}))
    except ApiError as error:
        words = get_args({"kind": KindName, "cache_isolation": Isolation}.get(str(error.param)))
        raise click.ClickException(
            f"{what}: {error}" + (f" It takes {', '.join(words)}." if words else "")
        ) from error
    return checked_upstreams(name, [config])[0]
