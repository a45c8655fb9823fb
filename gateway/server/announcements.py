"""What `saltgate serve` tells the operator."""

import json
import os
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from textwrap import indent

import click

from saltgate.admin_ui.paths import PREFIX, join_url
from saltgate.billing.operations.shadowed import ShadowedByAlias
from saltgate.engine.messages import ModelKind
from saltgate.gateway.server.address import Address
from saltgate.gateway.server.first_start import Created

_REFUSALS_BEFORE_A_NOTE = 40
_MOST_IDS = 10
_LOST_KEYS = (
    "Keys are given only once. `saltgate keys create TENANT` makes another for API_KEY, and\n"
    "`saltgate admin-key replace` a new admin key. Both need the same database settings as this server."
)
_FIRST_REQUESTS: dict[ModelKind, tuple[str, dict[str, object]]] = {
    "generation": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 50},
    ),
    "embedding": ("embeddings", {"input": "Say hello."}),
    "reranking": ("rerank", {"query": "A greeting", "documents": ["Good night.", "Hello."]}),
}


def announce_aliases(aliases: Mapping[str, str], shadowed: list[ShadowedByAlias]) -> None:
    for alias, model in aliases.items():
        click.echo(f"{alias} is an alias of {model}")
    for alias, model, price_ids, allowing, limiting in shadowed:
        if price_ids:
            message = f"prices of the alias {alias} do not apply; set them for {model}"
            click.echo(f"Warning: {message}: {_some(price_ids)}", err=True)
        if allowing:
            message = f"the alias {alias} in allowed_models allows nothing; put {model} in its place"
            click.echo(f"Warning: {message}: {_some(allowing)}", err=True)
        if limiting:
            message = f"limits on the alias {alias} do not apply; set them for {model}"
            click.echo(f"Warning: {message}: {_some(limiting)}", err=True)


def _some(ids: list[str]) -> str:
    return ", ".join(ids[:_MOST_IDS]) + f" and {len(ids) - _MOST_IDS:,} more" * (len(ids) > _MOST_IDS)


def announce_created(created: Created) -> None:
    for price in created.starter_prices:
        rates = price.per_million
        click.echo(
            f"Starter price for {price.model}, in {price.currency} per million tokens: "
            f"input {rates.input}"
            + f", cache read {rates.cache_read}, output {rates.output}" * (rates.output is not None)
            + "; cache write " * bool(rates.cache_write)
            + ", ".join(f"{ttl} {rate}" for ttl, rate in rates.cache_write.items())
        )
    for model in created.unpriced_models:
        click.echo(f"Warning: {model} is off sale until `saltgate prices create` gives it a price", err=True)
    for model in created.dropped_models:
        click.echo(f"Note: {model} was in the settings of the last start, and is not served now", err=True)
    for model in created.overridden_models:
        click.echo(f"Warning: {model} is served as the settings have it, not as the database does", err=True)


def announce_secrets(origin: str, created: Created, file: Path) -> Created:
    """Shows the new keys on a terminal. Any other output may be a log, so they and the link go to `file`.

    Returns what may still be shown.
    """
    keys = {"Admin key": created.admin_key, "Demo tenant key": created.demo_key}
    if sys.stdout.isatty():
        if any(keys.values()):
            click.echo("\nKeep these now. They are not stored, so they cannot be shown again.")
            click.echo(indent(_lines_of(keys), "  "), nl=False)
        return created
    link = join_url(origin, created.owner_link) if created.owner_link else None
    if text := _lines_of(secrets := keys | {"Link for the console's owner": link}):
        try:
            _append_privately(file, text)
        except OSError as error:
            lost = f"\n{_LOST_KEYS}" if any(keys.values()) else ""
            raise click.ClickException(f"cannot write new secrets to {file}: {error}{lost}") from error
        names = ", ".join(name.lower() for name, secret in secrets.items() if secret)
        click.echo(f"\nNew secrets ({names}) are in {file}. Keep them somewhere safe, and delete it.")
    return replace(created, admin_key=None, demo_key=None, owner_link=None)


def _append_privately(file: Path, text: str) -> None:
    """Each start adds a link until one is used, and must not replace keys that nobody has read yet."""
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w") as private:
        private.write(text)


def _lines_of(secrets: Mapping[str, str | None]) -> str:
    return "".join(f"{name + ':':16} {secret}\n" for name, secret in secrets.items() if secret)


def announce_when_ready(address: Address, origin: str, model: str, kind: ModelKind, created: Created) -> None:
    demo_key, refusals = created.demo_key, 0
    while (status := address.readiness()) != 200:
        refusals += status is not None
        if status and refusals == _REFUSALS_BEFORE_A_NOTE:
            click.echo(f"\nSaltgate is listening at {address.url}, but is not ready. Its log says why.")
        time.sleep(0.05)
    route, fields = _FIRST_REQUESTS[kind]
    body = json.dumps({"model": model, **fields})
    trust = f"--cacert {shlex.quote(str(address.tls.certificate))} " if address.tls else ""
    curl = (
        f'curl {trust}{address.url}/v1/{route} -H "Authorization: Bearer {demo_key or "$API_KEY"}" '
        f"-H 'Content-Type: application/json' -d {shlex.quote(body)}"
    )
    console = f"Console: {origin}{PREFIX}"
    if created.owner_link:
        link = join_url(origin, created.owner_link)
        console = f"This link works once, and makes you the console's owner:\n\n  {link}"
    parts = f"Saltgate is ready at {address.url}", console, "To try the API:", f"  {curl}"
    click.echo("\n" + "\n\n".join(parts) + ("\n" if demo_key else f"\n\n{_LOST_KEYS}\n"))
