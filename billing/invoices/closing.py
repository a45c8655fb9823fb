"""Closes each month with an invoice. Every worker tries, and a tenant's invoicing lock lets one succeed."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

import structlog

from saltgate.billing.accounts.repository import close_epoch
from saltgate.billing.accounts.settings import BillingSettings, get_calendar, get_settings
from saltgate.billing.core.errors import NotFoundError, StoreError
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.drafted_credit import update_drafted_credit
from saltgate.billing.invoices.drafts import draft_closed_epochs
from saltgate.billing.invoices.numbering import how_to_confirm, unconfirmed_series
from saltgate.billing.invoices.periods import lock_invoicing, mark_closed, tenants_not_closed_until
from saltgate.billing.invoices.repository import change_state, get_invoice_locked
from saltgate.billing.invoices.review import refresh_draft
from saltgate.billing.invoices.schemas import WaitsFor
from saltgate.billing.invoices.waiting import issue_or_hold, waiting_for_seller
from saltgate.billing.metering.throttling import throttled_write

GRACE = timedelta(minutes=15)  # for hosts whose clocks are behind, and for spools
LONGEST_WAIT = timedelta(hours=12)  # for a tenant's requests, so that one cannot put off its invoice for ever

IsRunning = Callable[[str, str], Awaitable[bool]]
"""Whether a tenant, by its id, has requests still running that were admitted in a month, by its name."""

_WAITING: dict[WaitsFor, str] = {
    "seller": "invoices wait for a seller; set one with `saltgate billing set --seller-name`",
    "charges": "invoices with nothing to pay stay drafts; see `saltgate invoices list --status draft`",
}

_log = structlog.get_logger()


async def close_months(database: Database, is_running: IsRunning | None = None) -> list[str]:
    """Invoice each tenant's finished months that have anything to bill, and return the invoices' ids.

    Drafts that waited for a seller are issued first, if there now is one.
    """
    async with database.read() as tx:
        settings, calendar = await get_settings(tx), await get_calendar(tx)
        last = calendar.month_before(calendar.month_of(tx.now - GRACE))
        until, may_wait = last.end, tx.now < last.end + LONGEST_WAIT
        behind = await tenants_not_closed_until(tx, until)
        ready = await waiting_for_seller(tx) if settings.seller.name else []
        has_work = behind or ready
        if has_work and settings.finalize_automatically and "invoice" in await unconfirmed_series(tx):
            _log.warning(f"since a restore, closing a month waits for {how_to_confirm('invoice')}")
            return []
    for invoice_id in ready:
        with _logging_failure("issuing a draft failed", invoice=invoice_id):
            await _issue_with_seller(database, invoice_id, settings)
    made: dict[str, WaitsFor | None] = {}
    for tenant_id in behind:
        if may_wait and is_running and await is_running(tenant_id, last.name):
            continue
        with _logging_failure("closing a month failed", tenant=tenant_id):
            made |= await _catch_up(database, tenant_id, until, settings, calendar)
    if made:
        _log.info("months closed", until=until.isoformat(), invoices=len(made))
    for waits_for, count in Counter(made.values()).items():
        if waits_for:
            _log.warning(_WAITING[waits_for], drafts=count)
    return list(made)


@contextmanager
def _logging_failure(event: str, **subject: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:  # noqa: BLE001  (one tenant must not hold up the rest)
        _log.error(event, **subject, exc_info=error)


async def _issue_with_seller(database: Database, invoice_id: str, settings: BillingSettings) -> None:
    async with throttled_write(database) as tx:
        with suppress(NotFoundError):  # it was discarded meanwhile
            if (await get_invoice_locked(tx, invoice_id)).waits_for == "seller":
                draft = await change_state(tx, await refresh_draft(tx, invoice_id), waits_for=None)
                if settings.finalize_automatically:
                    await issue_or_hold(tx, draft)
                await update_drafted_credit(tx, draft.tenant_id)


async def _catch_up(
    database: Database, tenant_id: str, until: datetime, settings: BillingSettings, calendar: Calendar
) -> dict[str, WaitsFor | None]:
    """Close the tenant's months, and return what each new invoice waits for, by its id."""
    # Apart, so that the tenant's row is free for new usage while its rollups are summed and claimed.
    async with throttled_write(database) as tx:
        if (closed_until := await lock_invoicing(tx, tenant_id)) < until:
            await close_epoch(tx, tenant_id)
    made = {}
    while closed_until < until:
        async with throttled_write(database) as tx:
            if (closed_until := await lock_invoicing(tx, tenant_id)) >= until:
                break
            closed_until = calendar.month_of(closed_until).end
            await mark_closed(tx, tenant_id, closed_until)
            if draft := await draft_closed_epochs(tx, tenant_id, closed_until, closes_month=True):
                made[draft.id] = await issue_or_hold(tx, draft) if settings.finalize_automatically else None
            await update_drafted_credit(tx, tenant_id)
    return made
