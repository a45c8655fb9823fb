from typing import Literal

from sqlalchemy import ColumnElement, and_, false, select

from billing.ids import is_id
from billing.responses.schemas import StoredResponse
from billing.responses.tables import stored_responses
from billing.store.transaction import Transaction, skip_existing, values_of

_DELETED_AT_ONCE = 1000
_columns = stored_responses.c


async def add_response(tx: Transaction, response: StoredResponse) -> None:
    """One that is there already stays as it is."""
    await tx.connection.execute(tx.upsert(stored_responses, skip_existing), values_of(response))


async def find_response(
    tx: Transaction, tenant_id: str, response_id: str, column: Literal["input", "output"]
) -> bytes | None:
    query = select(_columns[column]).where(_is_live(tx, tenant_id, response_id))
    found: bytes | None = await tx.connection.scalar(query)
    return found


async def delete_response(tx: Transaction, tenant_id: str, response_id: str) -> bool:
    result = await tx.connection.execute(
        stored_responses.delete().where(_is_live(tx, tenant_id, response_id))
    )
    return result.rowcount > 0


async def delete_some_expired(tx: Transaction) -> bool:
    """Whether there may be more."""
    due = select(_columns.id).where(_columns.expires_at <= tx.now).limit(_DELETED_AT_ONCE)
    result = await tx.connection.execute(stored_responses.delete().where(_columns.id.in_(due)))
    return result.rowcount == _DELETED_AT_ONCE


def _is_live(tx: Transaction, tenant_id: str, response_id: str) -> ColumnElement[bool]:
    if not is_id(response_id):
        return false()
    return and_(_columns.id == response_id, _columns.tenant_id == tenant_id, _columns.expires_at > tx.now)
