"""The settings of upstreams, from flags and from the tables of saltgate.toml."""

from collections.abc import Sequence
from typing import get_args
from urllib.parse import urlsplit

import click
from msgspec.structs import replace

from saltgate.gateway.backends.upstream.config import Isolation, UpstreamConfig
from saltgate.gateway.backends.upstream.kinds import KindName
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


def checked_http_url(text: str, what: str, *, is_base: bool = True) -> str:
    """Refuse what is not an HTTP URL. The error never quotes it, since it may hold a secret."""
    try:
        parts = urlsplit(text := text.strip())
        is_valid = (
            parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        )
    except ValueError:
        is_valid = False
    if not is_valid or (is_base and parts.query) or parts.fragment or any(map(str.isspace, text)):
        kind = "base URL" if is_base else "URL"
        raise click.ClickException(f"{what} must be a {kind} that starts with http:// or https://")
    return text.rstrip("/") if is_base else text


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
    base = checked_http_url(config.url, f"the URL of {what}")
    parts = urlsplit(base)
    if "@" in parts.netloc:
        raise click.ClickException(
            f"the URL of {what} has a user in it; give an api_key in saltgate.toml instead"
        )
    if parts.path.endswith("/completions"):
        raise click.ClickException(f"the URL of {what} names a route; end it before that, usually at /v1")
    api_key = config.api_key and config.api_key.strip()
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise click.ClickException(f"the api_key of {what} has a character that a header cannot hold")
    return replace(config, url=base if parts.path else f"{base}/v1", api_key=api_key)
