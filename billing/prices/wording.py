"""Prices and discounts in words, for warnings, confirmations and notices."""

from datetime import datetime
from zoneinfo import ZoneInfo

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import amount_text
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.schemas import Discount, Price


def rates_text(price: Price) -> str:
    return per_million_text(price.per_million.input, price.per_million.output, price.currency)


def per_million_text(input_rate: Amount, output_rate: Amount | None, currency: str) -> str:
    output = "" if output_rate is None else f" and output {amount_text(output_rate, currency)}"
    return f"input {amount_text(input_rate, currency)}{output} {currency} a million"


def price_text(price: Price) -> str:
    """Such as "the list price less 10% (input 0.90 and output 4.50 USD a million)"."""
    less = f" less {price.discount_percent}%" if price.discount_percent else ""
    return f"{'its own price' if price.tenant_id else 'the list price'}{less} ({rates_text(price)})"


def discount_text(discount: Discount) -> str:
    return f"{discount.percent}% off {discount.model or 'all models'}"


def time_text(moment: datetime, zone: ZoneInfo) -> str:
    return f"{moment.astimezone(zone):%-d %B %Y at %H:%M %Z}"


async def billing_time(tx: Transaction, moment: datetime) -> str:
    return time_text(moment, (await get_settings(tx)).zone)


async def tenant_name(tx: Transaction, tenant_id: str) -> str:
    return (await get_tenant(tx, tenant_id)).name
