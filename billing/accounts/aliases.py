"""Aliases of served models, stored so that prices and limits that name one can be refused.

Prices and limits go by served name, so one that named an alias would never apply.
"""

from collections.abc import Iterable, Mapping

from msgspec import UnsetType
from sqlalchemy import Column, Table, Text, select

from saltgate.billing.accounts.limits import Limits, LimitsChange
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.transaction import Transaction

# Those of the server that started last. Requests are resolved from each server's own settings.
model_aliases = Table(
    "model_aliases",
    metadata,
    Column("alias", Text, primary_key=True),
    Column("model", Text, nullable=False),
)


async def replace_aliases(tx: Transaction, aliases: Mapping[str, str]) -> None:
    await tx.connection.execute(model_aliases.delete())
    for alias, model in aliases.items():
        await tx.connection.execute(model_aliases.insert().values(alias=alias, model=model))


async def refuse_aliases(tx: Transaction, names: Iterable[str], param: str) -> None:
    given = {name.strip() for name in names}
    for alias, model in await tx.connection.execute(select(model_aliases).order_by(model_aliases.c.alias)):
        if alias in given:
            message = f"{alias!r} is an alias of {model!r}. '{param}' takes served names, so give {model!r}."
            raise InvalidInputError(message, param=param)


async def refuse_allowed_aliases(tx: Transaction, limits: Limits | LimitsChange | UnsetType | None) -> None:
    if limits and limits.allowed_models:
        await refuse_aliases(tx, limits.allowed_models, "limits.allowed_models")
    if limits and limits.models:
        await refuse_aliases(tx, limits.models, "limits.models")
