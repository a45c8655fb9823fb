"""Changing how long a tenant's transcripts are kept, and deleting those that it no longer wants."""

from contextlib import AbstractAsyncContextManager

from saltgate.billing.content.erased import wait_for_writers
from saltgate.billing.content.transcripts.schemas import Retention
from saltgate.billing.content.transcripts.service import delete_some_unwanted_transcripts, set_retention
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.throttling import throttled_write


async def change_retention(
    database: Database, change: AbstractAsyncContextManager[Transaction], tenant_id: str, retention: Retention
) -> None:
    """Set the retention in `change`, and then delete. If this is cut off, doing it again deletes the rest."""
    async with change as tx:
        await set_retention(tx, tenant_id, retention)
    await wait_for_writers(database, tenant_id)
    has_more = True
    while has_more:
        async with throttled_write(database) as tx:
            has_more = await delete_some_unwanted_transcripts(tx, tenant_id)
