"""Ends a tenant's own price, or moves or cancels its end. Its rates never change."""

from datetime import datetime

from msgspec.structs import replace

from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices import repository
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.schemas import End, NewEnd, Price
from saltgate.billing.prices.service import locked_price
from saltgate.billing.prices.tables import prices
from saltgate.billing.prices.wording import billing_time, rates_text, tenant_name


async def end_price(tx: Transaction, price_id: str, end: NewEnd) -> Price:
    """The list price then applies, less the tenant's discount, and never an older price of the tenant's."""
    price, book = await _own_price(tx, price_id)
    until = book.timeline_of(price).checked_end(price, end.at, tx.now)
    if until == price.effective_until:
        return price
    book.update(ended := await _set_end(tx, price, until))
    await _warn_of_what_follows(tx, book, ended, until)
    return ended


async def cancel_price_end(tx: Transaction, price_id: str) -> Price:
    price, book = await _own_price(tx, price_id)
    if price.effective_until is None:
        return price
    book.timeline_of(price).refuse_if_over(price, tx.now)
    return await _set_end(tx, price, None)


async def _own_price(tx: Transaction, price_id: str) -> tuple[Price, PriceBook]:
    price, book = await locked_price(tx, price_id)
    if price.tenant_id is None:
        raise ConflictError("Only a tenant's own price can end. Set a new list price, or retire the model.")
    return price, book


async def _set_end(tx: Transaction, price: Price, until: datetime | None) -> Price:
    await repository.set_end(tx, prices, price.id, until)
    action: Action = "price.end" if until else "price.cancel_end"
    await audit(tx, action, price.tenant_id, price.id, End(until), before=price, name=price.model)
    return replace(price, effective_until=until)


async def _warn_of_what_follows(tx: Transaction, book: PriceBook, price: Price, until: datetime) -> None:
    assert price.tenant_id
    tenant, model = await tenant_name(tx, price.tenant_id), price.model
    if (then := book.paid(model, price.currency, price.tenant_id, until)) is None:
        message = (
            f"{model} has no list price in {price.currency}, so the requests of {tenant} will be refused."
        )
        tx.warn("no_price", message)
    elif lost := price.ttls_not_in(then):
        message = (
            f"{tenant} loses cache writes for {', '.join(lost)} on {model}. Such requests will be refused."
        )
        tx.warn("ttl_ended", message)
    if then and (lost := price.tiers_not_in(then)):
        message = f"{tenant} loses these tiers of {model}: {', '.join(lost)}. Such requests will be refused."
        tx.warn("tier_ended", message)
    if later := book.timeline_of(price).after(price):
        start = await billing_time(tx, later.effective_from)
        tx.warn("later_price", f"Another price for {tenant} still starts on {start}: {rates_text(later)}.")
