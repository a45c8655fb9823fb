"""Prices and limits are by served name, so one that named an alias would never apply."""

from collections.abc import Iterable, Mapping

from msgspec import UnsetType
from sqlalchemy import select

from billing.accounts.limits import Limits, LimitsChange
from billing.aliases.tables import model_aliases
from billing.errors import InvalidInputError
from billing.store.transaction import Transaction


async def replace_aliases(tx: Transaction, aliases: Mapping[str, str]) -> None:
    await tx.connection.execute(model_aliases.delete())
    for alias, model in aliases.items():
        await tx.connection.execute(model_aliases.insert().values(alias=alias, model=model))


async def refuse_aliases(tx: Transaction, names: Iterable[str], param: str) -> None:
    given = {name.strip() for name in names}
    for alias, model in await tx.connection.execute(select(model_aliases).order_by(model_aliases.c.alias)):
        if alias in given:
            raise InvalidInputError(
                f"{alias!r} is an alias of {model!r}. '{param}' takes served names, so give {model!r}.",
                param=param,
            )


async def refuse_allowed_aliases(tx: Transaction, limits: Limits | LimitsChange | UnsetType | None) -> None:
    if limits and limits.allowed_models:
        await refuse_aliases(tx, limits.allowed_models, "limits.allowed_models")
