"""Closes each month with an invoice. Every worker tries, and a tenant's invoicing lock lets one succeed."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

import structlog

from saltgate.billing.accounts.repository import close_epoch
from saltgate.billing.accounts.settings import BillingSettings, get_calendar, get_settings
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.drafts import draft_closed_epochs
from saltgate.billing.invoices.issuing import finalize_invoice
from saltgate.billing.invoices.numbering import how_to_confirm, unconfirmed_series
from saltgate.billing.invoices.periods import lock_invoicing, mark_closed, tenants_not_closed_until
from saltgate.billing.metering.throttling import throttled_write

GRACE = timedelta(minutes=15)  # for hosts whose clocks are behind, and for spools
LONGEST_WAIT = timedelta(hours=12)  # for a tenant's requests, so that one cannot put off its invoice for ever

IsRunning = Callable[[str, str], Awaitable[bool]]
"""Whether a tenant, by its id, has requests still running that were admitted in a month, by its name."""

_log = structlog.get_logger()


async def close_months(database: Database, is_running: IsRunning | None = None) -> list[str]:
    """Invoice each tenant's finished months that have anything to bill, and return the invoices' ids."""
    async with database.read() as tx:
        settings, calendar = await get_settings(tx), await get_calendar(tx)
        last = calendar.month_before(calendar.month_of(tx.now - GRACE))
        until, may_wait = last.end, tx.now < last.end + LONGEST_WAIT
        behind = await tenants_not_closed_until(tx, until)
        if behind and settings.finalize_automatically and "invoice" in await unconfirmed_series(tx):
            _log.warning(f"since a restore, closing a month waits for {how_to_confirm('invoice')}")
            return []
    made = []
    for tenant_id in behind:
        if may_wait and is_running and await is_running(tenant_id, last.name):
            continue
        try:
            made += await _catch_up(database, tenant_id, until, settings, calendar)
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
    database: Database, tenant_id: str, until: datetime, settings: BillingSettings, calendar: Calendar
) -> list[str]:
    # Apart, so that the tenant's row is free for new usage while its rollups are summed and claimed.
    async with throttled_write(database) as tx:
        if (closed_until := await lock_invoicing(tx, tenant_id)) < until:
            await close_epoch(tx, tenant_id)
    made = []
    while closed_until < until:
        async with throttled_write(database) as tx:
            if (closed_until := await lock_invoicing(tx, tenant_id)) >= until:
                break
            closed_until = calendar.month_of(closed_until).end
            await mark_closed(tx, tenant_id, closed_until)
            if draft := await draft_closed_epochs(tx, tenant_id, closed_until):
                made.append(draft.id)
                if settings.finalize_automatically:
                    await finalize_invoice(tx, draft.id)
    return made
