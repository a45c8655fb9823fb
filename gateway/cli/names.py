"""The names that tenants call models by. Each leads to one model or upstream."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click

from billing.errors import InvalidInputError
from billing.fields import checked_label
from gateway.cli.settings import config_path


def checked_name(name: str, place: str) -> str:
    """Prices are kept under labels, so a name that is not one could never have a price."""
    try:
        if checked_label(name, "name") == name:
            return name
    except InvalidInputError as error:
        raise click.ClickException(f"{place}: {name!r} cannot name a model: {error}") from error
    raise click.ClickException(f"{place}: write {name!r} as {checked_label(name, 'name')!r}")


def checked_aliases(value: object, place: str) -> tuple[str, ...]:
    aliases: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(alias, str) and "," not in alias for alias in aliases):
        raise click.ClickException(
            f'{place}: aliases must be a list of names without commas, such as ["fast", "chat"], '
            f"not {value!r}"
        )
    return tuple(checked_name(alias, f"{place}: aliases") for alias in aliases)


def alias_targets(served: Collection[str], aliases: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """From each served name's aliases to each alias's served name."""
    targets: dict[str, str] = {}
    for name, alias in ((name, alias) for name, own in aliases.items() for alias in own):
        place = f"{config_path()}, model {name!r}: aliases has {alias!r}"
        if alias in served:
            raise click.ClickException(f"{place}, which is a served name already")
        if alias in targets:
            twin = " twice" if targets[alias] == name else f", and so has the model {targets[alias]!r}"
            raise click.ClickException(place + twin)
        targets[alias] = name
    return targets
