"""Likely mistakes in a price or a discount, found by comparing it with a book that does not have it yet."""

from collections.abc import Iterator, Sequence
from zoneinfo import ZoneInfo

from saltgate.billing.accounts.plans import Plan, Subscription
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.warnings import ChangeWarning
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.schemas import Discount, Price
from saltgate.billing.prices.wording import discount_text, rates_text, time_text


def price_mistakes(book: PriceBook, price: Price, zone: ZoneInfo) -> Iterator[ChangeWarning]:
    if (before := book.paid_at_start_of(price)) is None:
        return
    if ended := before.ttls_not_in(price):
        message = (
            f"It ends the sale of cache writes for {', '.join(ended)}. Requests for them will be refused."
        )
        yield ChangeWarning("ttl_ended", message)
    is_scheduled = price.effective_from > price.created_at
    if is_scheduled and (twins := book.timeline_of(price).starting_at(price.effective_from)):
        message = f"The price that was scheduled for the same moment ({rates_text(twins[0])}) is withdrawn."
        yield ChangeWarning("replaces_scheduled", message)
    if before.effective_until:
        message = f"The price that it replaces was to end on {time_text(before.effective_until, zone)}."
        yield ChangeWarning("end_lifted", f"{message} This one has no end.")
    if before.discount_percent:
        message = f"The tenant's discount of {before.discount_percent}% does not apply to its own price."
        yield ChangeWarning("own_price", message)


def discount_mistakes(
    book: PriceBook,
    discount: Discount,
    tenant: Tenant,
    models: Sequence[str],
    subscriptions: Sequence[tuple[Subscription, Plan]],
) -> Iterator[ChangeWarning]:
    """`models` are those that the discount is on."""
    start, until, timeline = (
        discount.effective_from,
        discount.effective_until,
        book.timeline_of_discount(discount),
    )
    if discount.percent == Amount(100):
        yield ChangeWarning("free", f"With {discount_text(discount)}, {tenant.name} pays nothing for them.")
    if own := [model for model in models if book.latest(model, tenant.currency, tenant.id, start)]:
        message = (
            f"{tenant.name} has its own price for {', '.join(own)}, which applies instead until it ends."
        )
        yield ChangeWarning("own_price", message)
    if not any(book.latest(model, tenant.currency, None, start) for model in models):
        message = f"There is no list price in {tenant.currency} to take {discount.percent}% off."
        yield ChangeWarning("no_price", message)
    if start > discount.created_at and (twins := timeline.starting_at(start)):
        message = f"The discount scheduled for the same moment ({discount_text(twins[0])}) is withdrawn."
        yield ChangeWarning("replaces_scheduled", message)
    elif until and (before := timeline.at(start)) and before == timeline.at(until):
        message = f"It replaces {discount_text(before)}, which does not come back when this one ends."
        yield ChangeWarning("replaces_for_good", message)
    for subscription, plan in subscriptions:
        if plan.discount_percent and discount.percent and (subscription.ends_at or start) >= start:
            message = f"The plan {plan.name} takes a further {plan.discount_percent}% off, on the invoice."
            yield ChangeWarning("plan_discount", message)
