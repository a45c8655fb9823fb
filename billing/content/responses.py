"""Responses that tenants asked to have stored, as bytes that only the gateway reads."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from sqlalchemy import Column, ColumnElement, ForeignKey, Index, and_, false, select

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
    Index(None, "expires_at"),  # those that are due to be deleted
)


_DELETED_AT_ONCE = 1000
_columns = stored_responses.c


async def add_response(tx: Transaction, response: StoredResponse) -> None:
    """Store a response, unless one with its id is there already."""
    await tx.add_new(stored_responses, **values_of(response))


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


def _is_live(tx: Transaction, tenant_id: str, response_id: str) -> ColumnElement[bool]:
    if not is_id(response_id):
        return false()
    return and_(_columns.id == response_id, _columns.tenant_id == tenant_id, _columns.expires_at > tx.now)
