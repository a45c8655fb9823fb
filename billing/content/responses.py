"""Responses that tenants asked to have stored, as bytes that only the gateway reads."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    ForeignKey,
    Index,
    Integer,
    and_,
    false,
    func,
    select,
)

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Transaction, values_of


class StoredResponse(Struct, frozen=True):
    id: str
    tenant_id: str
    input: bytes
    output: bytes
    expires_at: datetime


stored_responses = table_of(
    "stored_responses",
    StoredResponse,
    Column("tenant_id", ForeignKey(tenants.c.id), nullable=False),
    Column("size", Integer),  # of its input and output. One from before the bound has none, and is exempt
    Index(None, "expires_at"),  # those that are due to be deleted
    Index(None, "tenant_id", "id", "size"),  # a tenant's total, without reading its responses
)

_DELETED_AT_ONCE = 1000
_DELETED_FOR_ROOM_AT_ONCE = 50  # since these tend to be large
_columns = stored_responses.c


async def add_response(tx: Transaction, response: StoredResponse) -> None:
    """Store a response, unless one with its id is there already."""
    await tx.add_new(stored_responses, **values_of(response), size=len(response.input) + len(response.output))


async def find_response(
    tx: Transaction, tenant_id: str, response_id: str, column: Literal["input", "output"]
) -> bytes | None:
    query = select(_columns[column]).where(_is_live(tx, tenant_id, response_id))
    found: bytes | None = await tx.connection.scalar(query)
    return found


async def delete_response(tx: Transaction, tenant_id: str, response_id: str) -> bool:
    return await tx.delete(stored_responses, _is_live(tx, tenant_id, response_id)) > 0


async def delete_some_expired(tx: Transaction) -> bool:
    """Delete a batch of expired responses, and return whether there may be more."""
    return await tx.delete_some(_columns.id, _DELETED_AT_ONCE, _columns.expires_at <= tx.now)


async def newest_in_excess(tx: Transaction, most_bytes: int) -> dict[str, str]:
    """For each tenant that has more than `most_bytes`, the id of its newest response that does not fit."""
    total = func.sum(_columns.size, type_=BigInteger)
    over = select(_columns.tenant_id).group_by(_columns.tenant_id).having(total > most_bytes)
    with_newer = total.over(partition_by=_columns.tenant_id, order_by=_columns.id.desc())
    sizes = (
        select(_columns.tenant_id, _columns.id, with_newer.label("size"))
        .where(_columns.tenant_id.in_(over))
        .subquery()
    )
    query = select(sizes.c.tenant_id, func.max(sizes.c.id)).where(sizes.c.size > most_bytes)
    return dict((await tx.connection.execute(query.group_by(sizes.c.tenant_id))).all())


async def delete_some_up_to(tx: Transaction, tenant_id: str, response_id: str) -> bool:
    """Delete a batch of a tenant's responses that are no newer than one. Return whether there may be more."""
    are_these = _columns.tenant_id == tenant_id, _columns.id <= response_id, _columns.size.is_not(None)
    return await tx.delete_some(_columns.id, _DELETED_FOR_ROOM_AT_ONCE, *are_these)


def _is_live(tx: Transaction, tenant_id: str, response_id: str) -> ColumnElement[bool]:
    if not is_id(response_id):
        return false()
    return and_(_columns.id == response_id, _columns.tenant_id == tenant_id, _columns.expires_at > tx.now)
