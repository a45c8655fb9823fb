"""Changing the billing settings, which must not move a month that has usage, money or invoices."""

import re

from msgspec.structs import replace
from sqlalchemy import func, select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.settings import (
    BillingSettings,
    BillingSettingsChange,
    Party,
    billing_settings,
    get_calendar,
)
from saltgate.billing.core import fields
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.ids import time_of
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.metering.tables import usage_rollups

_PREFIX = re.compile(r"([A-Za-z][A-Za-z0-9._/-]*(?<![0-9]))?")


async def update_settings(tx: Transaction, change: BillingSettingsChange) -> BillingSettings:
    current = (await tx.connection.execute(select(billing_settings).with_for_update())).one().settings
    settings = _checked(fields.with_changes(current, change))
    update = billing_settings.update().values(settings=settings)
    if settings.timezone != current.timezone:
        update = update.values(earlier_zones=(await _calendar_in(tx, settings.timezone)).earlier_zones)
        await next_revision(tx)  # workers cache the calendar
    await tx.connection.execute(update)
    await audit(tx, "settings.update", None, "billing", change, before=current)
    return settings


async def _calendar_in(tx: Transaction, timezone: str) -> Calendar:
    """The calendar in a new time zone. It applies at once only if nothing counted would change its month."""
    old, new = await get_calendar(tx), Calendar(timezone)
    first_use = await tx.connection.scalar(select(func.min(usage_rollups.c.start)))
    first_entry = await tx.connection.scalar(select(func.min(ledger_entries.c.id)))
    counted = [at for at in (first_use, first_entry and time_of(first_entry)) if at]
    used_in = {one.month_of(at).name for one in (old, new) for at in (*counted, tx.now) if counted}
    has_invoices = await tx.connection.scalar(select(invoices.c.id).limit(1))
    return old.moved_to(timezone, tx.now) if has_invoices or len(used_in) > 1 else new


def _checked(settings: BillingSettings) -> BillingSettings:
    for param in ("invoice_prefix", "credit_note_prefix"):
        if not _PREFIX.fullmatch(getattr(settings, param)):
            rule = "takes A to Z, digits and . _ / -. It starts with a letter and ends in no digit."
            raise InvalidInputError.of(param, rule)
    if settings.invoice_prefix == settings.credit_note_prefix:
        raise InvalidInputError("Invoices and credit notes need different prefixes.", param="invoice_prefix")
    seller = settings.seller
    return replace(
        settings,
        seller=Party(
            fields.optional_label(seller.name, "seller.name"),
            fields.optional_paragraph(seller.address, "seller.address"),
            fields.optional_email(seller.email, "seller.email"),
            fields.optional_label(seller.tax_id, "seller.tax_id"),
        ),
        timezone=fields.checked_zone(fields.checked_label(settings.timezone, "timezone")).key,
        tax_name=fields.checked_label(settings.tax_name, "tax_name"),
        note=fields.optional_paragraph(settings.note, "note"),
        budget_alert_percents=sorted(set(settings.budget_alert_percents)),
    )
