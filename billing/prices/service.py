from billing.accounts.repository import get_tenant
from billing.aliases.service import refuse_aliases
from billing.amounts import Amount
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_currency, checked_label, checked_time
from billing.ids import new_id
from billing.prices import repository
from billing.prices.schemas import DEFAULT_IMPLICIT_TTL, NewPrice, Price, Rates
from billing.prices.tiers import checked_multipliers
from billing.prices.ttl import ttl_seconds
from billing.store.transaction import Transaction

STARTER_RATES = Rates(
    input=Amount("0.1"),
    output=Amount("0.4"),
    cache_read=Amount("0.01"),
    cache_write={"5m": Amount("0.125"), "30m": Amount("0.125"), "1h": Amount("0.2"), "12h": Amount("0.25")},
)


async def create_price(tx: Transaction, new: NewPrice, *, starter: bool = False) -> Price:
    price = await checked_price(tx, new, starter=starter)
    refuse_the_past(tx, price)
    await repository.add_price(tx, price)
    await audit(tx, "price.create", price.tenant_id, price.id, new)
    return price


def refuse_the_past(tx: Transaction, price: Price) -> None:
    if price.effective_from < tx.now:
        raise InvalidInputError(
            "A price cannot start in the past; leave 'effective_from' out to start now.",
            param="effective_from",
        )


async def checked_price(tx: Transaction, new: NewPrice, *, starter: bool = False) -> Price:
    """It is not stored."""
    await refuse_aliases(tx, [new.model], "model")
    return Price(
        id=new_id("price", tx.now),
        model=checked_label(new.model, "model"),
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
    )


async def create_starter_price(tx: Transaction, model: str) -> Price | None:
    """Give a list price to a model that has never had a price of any kind."""
    if await repository.was_ever_priced(tx, model):
        return None
    return await create_price(tx, NewPrice(model, STARTER_RATES), starter=True)


async def withdraw_price(tx: Transaction, price_id: str) -> Price:
    price = await repository.get_price(tx, price_id)
    if price.withdrawn_at is None and price.effective_from <= tx.now:
        raise ConflictError("This price has started, so it cannot be withdrawn; set a new one instead.")
    if price.withdrawn_at is None:
        await repository.mark_withdrawn(tx, price_id)
        await audit(tx, "price.withdraw", price.tenant_id, price.id)
    return await repository.get_price(tx, price_id)


async def _currency(tx: Transaction, new: NewPrice) -> str:
    given = None if new.currency is None else checked_currency(new.currency)
    if new.tenant_id is None:
        return given or "USD"
    tenant = await get_tenant(tx, new.tenant_id)
    if given not in (None, tenant.currency):
        raise InvalidInputError(f"This tenant is billed in {tenant.currency}, not {given}.", param="currency")
    return tenant.currency


def _ttls_by_length(rates: Rates) -> dict[int, str]:
    param = "per_million.cache_write"
    listed: dict[int, str] = {}
    for ttl in rates.cache_write:
        if (twin := listed.setdefault(ttl_seconds(ttl, param), ttl)) != ttl:
            raise InvalidInputError(f"'{param}' lists one TTL twice, as {twin} and {ttl}.", param=param)
    return listed


def _implicit_ttl(wanted: str | None, listed: dict[int, str]) -> str | None:
    if wanted is None:
        return None
    found = listed.get(ttl_seconds(wanted, "implicit_ttl"))
    if found is None and wanted != DEFAULT_IMPLICIT_TTL:
        raise InvalidInputError(
            f"'implicit_ttl' is {wanted}, which 'per_million.cache_write' does not list.",
            param="implicit_ttl",
        )
    return found
