import re

from msgspec.structs import replace
from sqlalchemy import select

from billing.accounts.limits import changed
from billing.audit.repository import audit
from billing.errors import InvalidInputError
from billing.fields import checked_label, checked_zone, optional_email, optional_label, optional_paragraph
from billing.settings.schemas import BillingSettings, BillingSettingsChange, Party
from billing.settings.tables import billing_settings
from billing.store.transaction import Transaction

_SELECT = select(billing_settings.c.settings)
_PREFIX = re.compile(r"([A-Za-z][A-Za-z0-9._/-]*(?<![0-9]))?")


async def get_settings(tx: Transaction) -> BillingSettings:
    settings: BillingSettings = (await tx.connection.execute(_SELECT)).scalar_one()
    return settings


async def update_settings(tx: Transaction, change: BillingSettingsChange) -> BillingSettings:
    current = (await tx.connection.execute(_SELECT.with_for_update())).scalar_one()
    settings = _checked(changed(current, change))
    await tx.connection.execute(billing_settings.update().values(settings=settings))
    await audit(tx, "settings.update", None, "billing", change)
    return settings


def _checked(settings: BillingSettings) -> BillingSettings:
    for param in ("invoice_prefix", "credit_note_prefix"):
        if not _PREFIX.fullmatch(getattr(settings, param)):
            raise InvalidInputError(
                f"'{param}' takes A to Z, digits and . _ / -. It starts with a letter and ends in no digit.",
                param=param,
            )
    if settings.invoice_prefix == settings.credit_note_prefix:
        raise InvalidInputError("Invoices and credit notes need different prefixes.", param="invoice_prefix")
    seller = settings.seller
    return replace(
        settings,
        seller=Party(
            optional_label(seller.name, "seller.name"),
            optional_paragraph(seller.address, "seller.address"),
            optional_email(seller.email, "seller.email"),
            optional_label(seller.tax_id, "seller.tax_id"),
        ),
        timezone=checked_zone(checked_label(settings.timezone, "timezone")).key,
        tax_name=checked_label(settings.tax_name, "tax_name"),
        note=optional_paragraph(settings.note, "note"),
        budget_alert_percents=sorted(set(settings.budget_alert_percents)),
    )
