"""The kind of each model, as a server last found it. It decides which rates the model's price needs."""

from typing import Literal

from msgspec import Struct
from sqlalchemy import Column, Text, select

from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction

ModelKind = Literal["generation", "embedding", "reranking"]


class KindOfModel(Struct, frozen=True):
    model: str
    kind: ModelKind


model_kinds = table_of("model_kinds", KindOfModel, Column("model", Text, primary_key=True))


async def known_kinds(tx: Transaction) -> dict[str, ModelKind]:
    return {row.model: row.kind for row in await tx.connection.execute(select(model_kinds))}


async def kind_of(tx: Transaction, model: str) -> ModelKind | None:
    kind: ModelKind | None = await tx.connection.scalar(
        select(model_kinds.c.kind).where(model_kinds.c.model == model)
    )
    return kind


async def store_kind(tx: Transaction, model: str, kind: ModelKind) -> None:
    await tx.put(model_kinds, KindOfModel(model, kind))


async def forget_kind(tx: Transaction, model: str) -> None:
    await tx.delete(model_kinds, model_kinds.c.model == model)
