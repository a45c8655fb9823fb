"""Ending a tenant's own price, cancelling its end, and withdrawing a price that has not started."""

from msgspec.structs import replace

from saltgate.admin_ui.access import OPERATOR_BILLING
from saltgate.admin_ui.forms.fields import Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices import endings, service
from saltgate.billing.prices.outcomes import price_outcome
from saltgate.billing.prices.repository import book_for, get_price, whole_book
from saltgate.billing.prices.schemas import NewEnd, Price
from saltgate.billing.prices.wording import rates_text, tenant_name, time_text


@form_view("/prices/{price_id}/end", OPERATOR_BILLING)
async def end_price(visit: Visit, price_id: str) -> Page:
    async with visit.read() as tx:
        price = await get_price(tx, price_id)
        name = await _name(tx, price)
    form = Form(
        f"End {name}",
        [Moment("at", "Ends", f"In {visit.zone.key}. Empty is now.", zone=visit.zone)],
        submit="End price",
        back="/prices",
        intro=f"It is {rates_text(price)}. The list price then applies, less any discount of the tenant's.",
        initial={"at": price.effective_until},
    )

    async def end(tx: Transaction) -> str:
        ended = await endings.end_price(tx, price.id, form.new(NewEnd))
        if ended.effective_until == price.effective_until:
            raise ConflictError("This price has that end already, so nothing was changed.", param="at")
        book = await book_for(tx, price.tenant_id, price.model)
        return await price_outcome(tx, book, price, ended.effective_until or tx.now)

    return await visit.save(form, end, "End set. {}".format, confirm=str)


@form_view("/prices/{price_id}/cancel-end", OPERATOR_BILLING)
async def cancel_price_end(visit: Visit, price_id: str) -> Page:
    async with visit.read() as tx:
        price = await get_price(tx, price_id)
        name = await _name(tx, price)
    intro, done = "It has no end.", "This price had no end, so nothing was changed."
    if price.effective_until:
        intro = f"It then stays at {rates_text(price)} after {time_text(price.effective_until, visit.zone)}."
        done = f"End cancelled: {name} stays at {rates_text(price)}."
    form = Form(f"Cancel the end of {name}", submit="Cancel the end", back="/prices", intro=intro)
    return await visit.save(form, lambda tx: endings.cancel_price_end(tx, price.id), done)


@form_view("/prices/{price_id}/withdraw", OPERATOR_BILLING)
async def withdraw_price(visit: Visit, price_id: str) -> Page:
    async with visit.read() as tx:
        price, book = await get_price(tx, price_id), await whole_book(tx)
        for one in book.timeline_of(price).hidden_by(price):
            book.update(replace(one, withdrawn_at=tx.now))
        book.update(replace(price, withdrawn_at=tx.now))
        name, outcome = await _name(tx, price), await price_outcome(tx, book, price, price.effective_from)
    if price.withdrawn_at:
        intro = done = "This price has been withdrawn already."
    elif price.effective_from <= tx.now:
        intro = done = "This price has started, so it cannot be withdrawn."
    else:
        intro, done = f"Its {rates_text(price)} will not apply. {outcome}", f"Price withdrawn. {outcome}"
    form = Form(f"Withdraw {name}", submit="Withdraw", back="/prices", intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: service.withdraw_price(tx, price.id), done)


async def _name(tx: Transaction, price: Price) -> str:
    if price.tenant_id:
        return f"the price of {price.model} for {await tenant_name(tx, price.tenant_id)}"
    return f"the list price of {price.model} in {price.currency}"
