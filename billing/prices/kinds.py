"""The kind of each model, as a server last found it. It decides which rates the model's price needs."""

from msgspec import Struct
from sqlalchemy import Column, Text, select

from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.offers import ModelKind


class KindOfModel(Struct, frozen=True):
    """Without a `kind`, the model has been added and has yet to be probed."""

    model: str
    kind: ModelKind | None


model_kinds = table_of("model_kinds", KindOfModel, Column("model", Text, primary_key=True))


async def known_kinds(tx: Transaction) -> dict[str, ModelKind]:
    return {row.model: row.kind for row in await tx.connection.execute(select(model_kinds)) if row.kind}


async def kind_of(tx: Transaction, model: str) -> ModelKind | None:
    kind: ModelKind | None = await tx.connection.scalar(
        select(model_kinds.c.kind).where(model_kinds.c.model == model)
    )
    return kind


async def may_be_an_encoder(tx: Transaction, model: str) -> bool:
    """Whether there is such a model, and it is not known to generate."""
    return model.isprintable() and await _has_row(tx, model) and await kind_of(tx, model) != "generation"


async def await_kind(tx: Transaction, model: str) -> None:
    if not await _has_row(tx, model):
        await tx.put(model_kinds, KindOfModel(model, None))


async def store_kind(tx: Transaction, model: str, kind: ModelKind) -> None:
    await tx.put(model_kinds, KindOfModel(model, kind))


async def forget_kind(tx: Transaction, model: str) -> None:
    await tx.delete(model_kinds, model_kinds.c.model == model)


async def _has_row(tx: Transaction, model: str) -> bool:
    return bool(await tx.connection.scalar(select(model_kinds.c.model).where(model_kinds.c.model == model)))
