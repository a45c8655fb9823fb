"""Tenants' discounts off the list price."""

import dataclasses
from datetime import datetime

from msgspec.structs import replace

from saltgate.admin_ui.access import EVERYONE, OPERATOR_BILLING
from saltgate.admin_ui.forms.fields import Choice, Moment, Money
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.shared import tenant_choice
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.operations.pricing import give_discount
from saltgate.billing.prices import discounts
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.outcomes import tenant_outcome
from saltgate.billing.prices.repository import all_discounts, book_for, get_discount, list_discounts
from saltgate.billing.prices.schemas import Discount, NewDiscount, NewEnd
from saltgate.billing.prices.wording import discount_text, tenant_name, time_text

_LIST = "/prices/discounts"


@view(_LIST, EVERYONE)
async def show_discounts(visit: Visit) -> Page:
    async with visit.read() as tx:
        page = await list_discounts(tx, visit.page_request, tenant_id=visit.tenant_filter)
        book = PriceBook(discounts=await all_discounts(tx, visit.tenant_filter))
        names = await NamesById.read(tx, visit.own_tenant_id)
    return visit.show("discounts.html", page=page, book=book, names=names)


@form_view(f"{_LIST}/new", OPERATOR_BILLING)
async def new_discount(visit: Visit) -> Page:
    async with visit.read() as tx:
        names = await NamesById.read(tx, None)
    models, zone = {name: name for name in visit.gateway.models}, visit.zone
    tenant = dataclasses.replace(tenant_choice(names.tenants, blank="Choose one"), required=True)
    form = Form(
        "Give a discount",
        [
            tenant,
            Money("percent", "Off the list price", "0 leaves one model out.", required=True, unit="%"),
            Choice("model", "Model", options=models, blank="All models", is_wide=True),
            f"Dates, in {zone.key}",
            Moment("effective_from", "Starts", "Empty is now.", zone=zone),
            Moment("effective_until", "Ends", "Empty is when the next one starts.", zone=zone),
        ],
        submit="Give discount",
        back=_LIST,
        intro="It follows every change of the list price. A discount on one model beats one on all, and the "
        "tenant's own price beats both.",
        initial={"tenant_id": visit.tenant_filter, "model": visit.chosen("model", list(models))},
    )

    async def give(tx: Transaction) -> str:
        discount = await give_discount(tx, form.new(NewDiscount))
        outcome = await _outcome(visit, tx, discount, discount.effective_from)
        until = discount.effective_until
        return f"{outcome} The discount ends on {time_text(until, zone)}." if until else outcome

    return await visit.save(form, give, "Discount given. {}".format, confirm=str)


@form_view(f"{_LIST}/{{discount_id}}/end", OPERATOR_BILLING)
async def end_discount(visit: Visit, discount_id: str) -> Page:
    discount, name = await _named(visit, discount_id)
    form = Form(
        f"End {name}",
        [Moment("at", "Ends", f"In {visit.zone.key}. Empty is now.", zone=visit.zone)],
        submit="End discount",
        back=_LIST,
        initial={"at": discount.effective_until},
    )

    async def end(tx: Transaction) -> str:
        ended = await discounts.end_discount(tx, discount.id, form.new(NewEnd))
        if ended.effective_until == discount.effective_until:
            raise ConflictError("This discount has that end already, so nothing was changed.", param="at")
        return await _outcome(visit, tx, discount, ended.effective_until or tx.now)

    return await visit.save(form, end, "End set. {}".format, confirm=str)


@form_view(f"{_LIST}/{{discount_id}}/cancel-end", OPERATOR_BILLING)
async def cancel_discount_end(visit: Visit, discount_id: str) -> Page:
    discount, name = await _named(visit, discount_id)
    intro, done = "It has no end.", "This discount had no end, so nothing was changed."
    if discount.effective_until:
        intro = f"It then goes on after {time_text(discount.effective_until, visit.zone)}."
        done = f"End cancelled: {name} goes on."
    form = Form(f"Cancel the end of {name}", submit="Cancel the end", back=_LIST, intro=intro)
    return await visit.save(form, lambda tx: discounts.cancel_discount_end(tx, discount.id), done)


@form_view(f"{_LIST}/{{discount_id}}/withdraw", OPERATOR_BILLING)
async def withdraw_discount(visit: Visit, discount_id: str) -> Page:
    discount, name = await _named(visit, discount_id)
    async with visit.read() as tx:
        book = await book_for(tx, discount.tenant_id)
        book.update_discount(replace(discount, withdrawn_at=tx.now))
        intro = await _outcome(visit, tx, discount, discount.effective_from, book)
    done = f"Discount withdrawn. {intro}"
    if discount.withdrawn_at:
        intro = done = "This discount has been withdrawn already."
    elif discount.effective_from <= tx.now:
        intro = "This discount has started, so it cannot be withdrawn."
    form = Form(f"Withdraw {name}", submit="Withdraw", back=_LIST, intro=intro, is_dangerous=True)
    return await visit.save(form, lambda tx: discounts.withdraw_discount(tx, discount.id), done)


async def _named(visit: Visit, discount_id: str) -> tuple[Discount, str]:
    async with visit.read() as tx:
        discount = await get_discount(tx, discount_id)
        return discount, f"{discount_text(discount)} for {await tenant_name(tx, discount.tenant_id)}"


async def _outcome(
    visit: Visit, tx: Transaction, discount: Discount, moment: datetime, book: PriceBook | None = None
) -> str:
    models = [discount.model] if discount.model else list(visit.gateway.models)
    book = book or await book_for(tx, discount.tenant_id)
    return await tenant_outcome(tx, book, discount.tenant_id, models, moment)
