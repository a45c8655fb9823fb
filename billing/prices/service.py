from msgspec import UNSET
from msgspec.structs import asdict, replace

from saltgate.billing.accounts.aliases import refuse_aliases
from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_currency, checked_label, checked_time
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.prices import repository
from saltgate.billing.prices.book import PriceBook
from saltgate.billing.prices.kinds import kind_of, may_be_an_encoder, store_kind
from saltgate.billing.prices.meters import unit_meters
from saltgate.billing.prices.offers import ModelKind, ModelOffer
from saltgate.billing.prices.schemas import (
    DEFAULT_IMPLICIT_TTL,
    NewPrice,
    Price,
    PriceTerms,
    Rates,
    UnitRates,
)
from saltgate.billing.prices.tables import prices
from saltgate.billing.prices.tiers import checked_multipliers
from saltgate.billing.prices.timeline import refuse_the_past
from saltgate.billing.prices.ttl import ttl_seconds

STARTER_RATES = Rates(
    input=Amount("0.1"),
    output=Amount("0.4"),
    cache_read=Amount("0.01"),
    cache_write={"5m": Amount("0.125"), "30m": Amount("0.125"), "1h": Amount("0.2"), "12h": Amount("0.25")},
)


async def create_price(tx: Transaction, new: NewPrice, *, starter: bool = False) -> Price:
    """Adds a price. One that was scheduled for the same moment is withdrawn, and so cannot come back."""
    await lock_installation(tx)
    price = await checked_price(tx, new, starter=starter)
    refuse_the_past(price, tx.now)
    book = await repository.book_for(tx, price.tenant_id, price.model)
    before = book.paid_at_start_of(price)
    if price.effective_from > tx.now:
        await _withdraw(tx, book.timeline_of(price).starting_at(price.effective_from))
    await repository.add_price(tx, price)
    await _store_discounted(tx, price)
    await audit(
        tx,
        "price.create",
        price.tenant_id,
        price.id,
        replace(new, implicit_ttl=price.implicit_ttl),
        before=before and PriceTerms.of(before),
        name=price.model,
        currency=price.currency,
    )
    return price


async def checked_price(tx: Transaction, new: NewPrice, *, starter: bool = False) -> Price:
    """Check a new price and build it, without storing it."""
    await refuse_aliases(tx, [new.model], "model")
    await _check_rates(tx, model := checked_label(new.model, "model"), new.per_million)
    return Price(
        id=new_id("price", tx.now),
        model=model,
        tenant_id=new.tenant_id,
        currency=await _currency(tx, new),
        per_million=new.per_million,
        min_cache_tokens=new.min_cache_tokens,
        implicit_ttl=_implicit_ttl(new.implicit_ttl, _ttls_by_length(new.per_million)),
        starter=starter,
        effective_from=checked_time(new.effective_from or tx.now, "effective_from"),
        created_at=tx.now,
        withdrawn_at=None,
        tier_multipliers=checked_multipliers(new.tier_multipliers),
        unit_rates=_checked_unit_rates(new.unit_rates),
    )


async def create_starter_price(tx: Transaction, model: str, offer: ModelOffer | None = None) -> Price | None:
    """A list price for a model that has never had one, until the operator sets a price for any model."""
    if await repository.was_ever_priced(tx, model) or await repository.has_real_prices(tx):
        return None
    offer = (offer or ModelOffer()).for_kind(await kind_of(tx, model))
    price = offer.part_of(await checked_price(tx, NewPrice(model, STARTER_RATES)))
    new = NewPrice(model, price.per_million, tier_multipliers=price.tier_multipliers)
    return await create_price(tx, new, starter=True)


async def note_kind(tx: Transaction, model: str, kind: ModelKind) -> None:
    """Stores a model's kind. A starter price that was made for another kind gives way to one that fits."""
    await lock_installation(tx)
    if await kind_of(tx, model) == kind:
        return
    await store_kind(tx, model, kind)
    price = (await repository.book_for(tx, None, model)).latest(model, "USD", None, tx.now)
    if price and price.starter and (price.per_million.output is None) == (kind == "generation"):
        rates = STARTER_RATES if kind == "generation" else Rates(STARTER_RATES.input)
        await create_price(tx, NewPrice(model, rates, tier_multipliers=price.tier_multipliers), starter=True)


async def withdraw_price(tx: Transaction, price_id: str) -> Price:
    """Takes back a price that has not started, so that nothing changes at its start."""
    price, book = await locked_price(tx, price_id)
    withdrawn = book.timeline_of(price).to_withdraw(price, tx.now)
    await _withdraw(tx, withdrawn)
    for one in withdrawn:
        book.update(replace(one, withdrawn_at=tx.now))
    if stays := book.timeline_of(price).at(price.effective_from):
        await _store_discounted(tx, stays)  # for a server whose clock had passed the start already
    return await repository.get_price(tx, price_id)


async def locked_price(tx: Transaction, price_id: str) -> tuple[Price, PriceBook]:
    """A price to change, with those around it. Nobody else changes any of them until the commit."""
    await lock_installation(tx)
    price = await repository.get_price(tx, price_id)
    if price.list_price_id:
        raise ConflictError(f"This is {price.list_price_id} less a discount; change that or the discount.")
    return price, await repository.book_for(tx, price.tenant_id, price.model)


async def _withdraw(tx: Transaction, scheduled: list[Price]) -> None:
    for one in scheduled:
        await repository.mark_withdrawn(tx, prices, one.id)
        was = NewPrice(one.model, effective_from=one.effective_from, **asdict(PriceTerms.of(one)))
        await audit(
            tx, "price.withdraw", one.tenant_id, one.id, before=was, name=one.model, currency=one.currency
        )


async def _store_discounted(tx: Transaction, price: Price) -> None:
    if price.tenant_id is None:
        await repository.store_discounted(tx, [price], await repository.percents_off(tx, price.model))


async def _check_rates(tx: Transaction, model: str, rates: Rates) -> None:
    if rates == Rates(rates.input) and await may_be_an_encoder(tx, model):
        return
    for name in ("output", "cache_read"):
        if getattr(rates, name) is None:
            problem = (
                "is required. Input alone will do only for an embedding or reranking model that is served."
            )
            raise InvalidInputError.of(f"per_million.{name}", problem)


async def _currency(tx: Transaction, new: NewPrice) -> str:
    given = None if new.currency is None else checked_currency(new.currency)
    if new.tenant_id is None:
        return given or "USD"
    tenant = await get_tenant(tx, new.tenant_id)
    if given not in (None, tenant.currency):
        raise InvalidInputError(f"This tenant is billed in {tenant.currency}, not {given}.", param="currency")
    return tenant.currency


def _checked_unit_rates(rates: UnitRates) -> UnitRates:
    if unknown := (rates or {}).keys() - unit_meters():
        known = ", ".join(unit_meters()) or "none"
        problem = f"has no meter {min(unknown)[:80]!r}. Its meters are: {known}."
        raise InvalidInputError.of("unit_rates", problem)
    return rates or UNSET


def _ttls_by_length(rates: Rates) -> dict[int, str]:
    param = "per_million.cache_write"
    listed: dict[int, str] = {}
    for ttl in rates.cache_write:
        if (twin := listed.setdefault(ttl_seconds(ttl, param), ttl)) != ttl:
            raise InvalidInputError.of(param, f"lists one TTL twice, as {twin} and {ttl}.")
    return listed


def _implicit_ttl(wanted: str | None, listed: dict[int, str]) -> str | None:
    if wanted is None:
        return None
    found = listed.get(ttl_seconds(wanted, "implicit_ttl"))
    if found is None and wanted != DEFAULT_IMPLICIT_TTL:
        problem = f"is {wanted}, which 'per_million.cache_write' does not list."
        raise InvalidInputError.of("implicit_ttl", problem)
    return found
