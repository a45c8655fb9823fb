"""What tenants pay after a change, in words, for the console to confirm."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.wording import billing_time, price_text, rates_text

_MOST_MODELS = 3


async def tenant_outcome(
    tx: Transaction, book: PriceBook, tenant_id: str, models: Sequence[str], moment: datetime
) -> str:
    """What the tenant pays for the first few of the models from `moment` on."""
    tenant, since = await get_tenant(tx, tenant_id), await _since(tx, moment)
    paid = [price for model in models if (price := book.in_force(model, tenant, moment))]
    if not paid:
        return f"{since}, {tenant.name} has no price for {', '.join(models[:_MOST_MODELS]) or 'any model'}."
    told = "; ".join(f"{price_text(price)} for {price.model}" for price in paid[:_MOST_MODELS])
    more = f" Its Pricing page has the other {len(paid) - _MOST_MODELS}." if paid[_MOST_MODELS:] else ""
    return f"{since}, {tenant.name} pays {told}.{more}"


async def price_outcome(tx: Transaction, book: PriceBook, price: Price, moment: datetime) -> str:
    """What those pay at `moment` whom the price is or was for."""
    if price.tenant_id:
        return await tenant_outcome(tx, book, price.tenant_id, [price.model], moment)
    since, model, currency = await _since(tx, moment), price.model, price.currency
    if (listed := book.latest(model, currency, None, moment)) is None:
        return f"{since}, {model} has no list price in {currency}."
    billed_in_it = await tx.connection.scalars(select(tenants.c.id).where(tenants.c.currency == currency))
    paid = (book.paid(model, currency, tenant_id, moment) for tenant_id in billed_in_it)
    percents = [one.discount_percent for one in paid if one and one.tenant_id is None]
    discounted = sum(percent is not None for percent in percents)
    whom = f"{len(percents):,} tenant{'s' * (len(percents) != 1)}"
    less = f", {discounted:,} of them with a discount off it" if discounted else ""
    return f"{since}, the list price of {model} is {rates_text(listed)}. It applies to {whom}{less}."


async def _since(tx: Transaction, moment: datetime) -> str:
    return f"From {await billing_time(tx, moment)}" if moment > tx.now else "From now on"
