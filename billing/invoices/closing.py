"""Months close by themselves. Every worker tries, and the lock on a tenant's books lets one succeed."""

from datetime import datetime, timedelta

import structlog

from billing.accounts.repository import close_epoch
from billing.errors import StoreError
from billing.invoices.drafts import draft_closed_epochs
from billing.invoices.issuing import finalize_invoice
from billing.invoices.months import Month
from billing.ledger.books import lock_books, mark_closed, tenants_not_closed_until
from billing.settings.schemas import BillingSettings
from billing.settings.service import get_settings
from billing.store.database import Database

GRACE = timedelta(minutes=15)  # for requests that were running at midnight

_log = structlog.get_logger()


async def close_months(database: Database) -> list[str]:
    """Returns the ids of the invoices that it made: one for each tenant and month that has anything."""
    async with database.read() as tx:
        settings = await get_settings(tx)
        until = Month.containing(tx.now - GRACE, settings.zone).start
        behind = await tenants_not_closed_until(tx, until)
    made = []
    for tenant_id in behind:
        try:
            made += await _catch_up(database, tenant_id, until, settings)
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001  (one tenant must not hold up the rest)
            _log.error("closing a month failed", tenant=tenant_id, exc_info=error)
    if made:
        _log.info("months closed", until=until.isoformat(), invoices=len(made))
    if made and not settings.seller.name:
        _log.warning("invoices name no seller; set one with `saltgate billing set --seller-name`")
    return made


async def _catch_up(
    database: Database, tenant_id: str, until: datetime, settings: BillingSettings
) -> list[str]:
    # Apart, so that the tenant's row is free for new usage while its rollups are summed and claimed.
    async with database.write() as tx:
        if (closed_until := await lock_books(tx, tenant_id)) < until:
            await close_epoch(tx, tenant_id)
    made = []
    while closed_until < until:
        async with database.write() as tx:
            if (closed_until := await lock_books(tx, tenant_id)) >= until:
                break
            closed_until = Month.containing(closed_until, settings.zone).end
            await mark_closed(tx, tenant_id, closed_until)
            if draft := await draft_closed_epochs(tx, tenant_id, closed_until):
                made.append(draft.id)
                if settings.finalize_automatically:
                    await finalize_invoice(tx, draft.id)
    return made
