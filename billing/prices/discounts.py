"""Gives, ends and withdraws tenants' discounts off the list price."""

from datetime import datetime

from msgspec.structs import replace

from saltgate.billing.accounts.aliases import refuse_aliases
from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.currencies import rounded_to
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_percent, checked_time
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices import repository
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.discounted import PERCENT_PLACES
from saltgate.billing.prices.schemas import Discount, DiscountTerms, End, NewDiscount, NewEnd
from saltgate.billing.prices.tables import discounts
from saltgate.billing.prices.timeline import Timeline, refuse_the_past
from saltgate.billing.prices.wording import billing_time, discount_text


async def create_discount(tx: Transaction, new: NewDiscount) -> Discount:
    """Adds a discount, which takes over from the tenant's last one on the same models when it starts."""
    await lock_installation(tx)
    discount = await _checked_discount(tx, new)
    timeline, start = await _timeline(tx, discount), discount.effective_from
    before = timeline.at(start)
    if start > tx.now:
        await _withdraw(tx, timeline.starting_at(start))
    await repository.add_discount(tx, discount)
    listed = await repository.prices_for(tx, None, discount.model)
    book = PriceBook(listed)
    standing = (
        one for one in listed if book.timeline_of(one).status(one, tx.now) in ("current", "scheduled")
    )
    await repository.store_discounted(tx, standing, [discount.percent])
    await audit(
        tx,
        "discount.create",
        discount.tenant_id,
        discount.id,
        replace(new, effective_from=start),
        before=before and DiscountTerms(before.percent, before.effective_until),
        name=discount_text(discount),
    )
    return discount


async def end_discount(tx: Transaction, discount_id: str, end: NewEnd) -> Discount:
    """Ends a discount, or moves its end. An earlier one does not come back."""
    discount, timeline = await _locked(tx, discount_id)
    until = timeline.checked_end(discount, end.at, tx.now)
    if until != discount.effective_until and (later := timeline.after(discount)):
        start = await billing_time(tx, later.effective_from)
        tx.warn("later_discount", f"Another discount still starts on {start}: {discount_text(later)}.")
    return await _set_end(tx, discount, until)


async def cancel_discount_end(tx: Transaction, discount_id: str) -> Discount:
    discount, timeline = await _locked(tx, discount_id)
    if discount.effective_until:
        timeline.refuse_if_over(discount, tx.now)
    return await _set_end(tx, discount, None)


async def withdraw_discount(tx: Transaction, discount_id: str) -> Discount:
    discount, timeline = await _locked(tx, discount_id)
    await _withdraw(tx, timeline.to_withdraw(discount, tx.now))
    return await repository.get_discount(tx, discount_id)


async def _checked_discount(tx: Transaction, new: NewDiscount) -> Discount:
    if rounded_to(checked_percent(new.percent, "percent"), PERCENT_PLACES) != new.percent:
        raise InvalidInputError.of("percent", f"may have at most {PERCENT_PLACES} decimals.")
    if new.model is not None:
        await refuse_aliases(tx, [new.model], "model")
    elif not new.percent:
        raise InvalidInputError.of("percent", "must be above 0 for all models. To stop a discount, end it.")
    discount = Discount(
        id=new_id("disc", tx.now),
        tenant_id=(await get_tenant(tx, new.tenant_id)).id,
        model=None if new.model is None else checked_label(new.model, "model"),
        percent=new.percent,
        effective_from=checked_time(new.effective_from or tx.now, "effective_from"),
        effective_until=new.effective_until and checked_time(new.effective_until, "effective_until"),
        created_at=tx.now,
        withdrawn_at=None,
    )
    refuse_the_past(discount, tx.now)
    if discount.effective_until and discount.effective_until <= discount.effective_from:
        raise InvalidInputError.of("effective_until", "must be after the discount's start.")
    return discount


async def _timeline(tx: Transaction, discount: Discount) -> Timeline[Discount]:
    book = PriceBook(discounts=await repository.all_discounts(tx, discount.tenant_id))
    return book.timeline_of_discount(discount)


async def _locked(tx: Transaction, discount_id: str) -> tuple[Discount, Timeline[Discount]]:
    await lock_installation(tx)
    discount = await repository.get_discount(tx, discount_id)
    return discount, await _timeline(tx, discount)


async def _set_end(tx: Transaction, discount: Discount, until: datetime | None) -> Discount:
    if until != discount.effective_until:
        await repository.set_end(tx, discounts, discount.id, until)
        action: Action = "discount.end" if until else "discount.cancel_end"
        name = discount_text(discount)
        await audit(tx, action, discount.tenant_id, discount.id, End(until), before=discount, name=name)
    return replace(discount, effective_until=until)


async def _withdraw(tx: Transaction, scheduled: list[Discount]) -> None:
    for one in scheduled:
        await repository.mark_withdrawn(tx, discounts, one.id)
        await audit(tx, "discount.withdraw", one.tenant_id, one.id, before=one, name=discount_text(one))
