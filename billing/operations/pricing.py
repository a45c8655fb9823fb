"""Sets prices and discounts as an operator does: with warnings, some of which need the models and costs."""

from saltgate.billing.accounts.plans import subscriptions_of
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.warnings import warnings_for_discount, warnings_for_prices
from saltgate.billing.models.repository import definitions
from saltgate.billing.prices.discounts import create_discount
from saltgate.billing.prices.mistakes import discount_mistakes, price_mistakes
from saltgate.billing.prices.repository import book_for
from saltgate.billing.prices.schemas import Discount, NewDiscount, NewPrice, Price
from saltgate.billing.prices.service import checked_price, create_price


async def set_price(tx: Transaction, new: NewPrice) -> Price:
    await warn_of_price(tx, await checked_price(tx, new))
    price = await create_price(tx, new)
    tx.warnings.extend(await warnings_for_prices(tx, [price]))
    return price


async def warn_of_price(tx: Transaction, price: Price) -> None:
    """Warns of what is wrong with a price that has not been stored, other than its margin."""
    book = await book_for(tx, price.tenant_id, price.model)
    tx.warnings.extend(price_mistakes(book, price, (await get_settings(tx)).zone))
    await _warn_unless_served(tx, price.model)


async def give_discount(tx: Transaction, new: NewDiscount) -> Discount:
    tenant = await get_tenant(tx, new.tenant_id)
    book = await book_for(tx, tenant.id)
    discount = await create_discount(tx, new)
    models = [discount.model] if discount.model else sorted(await definitions(tx))
    tx.warnings.extend(
        discount_mistakes(book, discount, tenant, models, await subscriptions_of(tx, tenant.id))
    )
    if discount.model:
        await _warn_unless_served(tx, discount.model)
    tx.warnings.extend(await warnings_for_discount(tx, discount))
    return discount


async def _warn_unless_served(tx: Transaction, model: str) -> None:
    if model not in await definitions(tx):
        tx.warn("not_served", f"No model called {model!r} is served.")
