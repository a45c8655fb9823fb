"""A list price less a discount is a price of its own, so whatever bills or reports needs only a price's id.

All tenants with the same percentage share it. It follows from the list price and the percentage alone, its id
too, so a worker works it out and never loads it. The stored row is for records to refer to.
"""

from msgspec import UNSET
from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded_down
from saltgate.billing.prices.schemas import Price, Rates

PERCENT_PLACES = 2

_RATE_PLACES = 18  # as for any rate, so that the cost of a token fits the admission store's digits
_RANDOM_DIGITS = 10  # at the end of an id


def discounted(listed: Price, percent: Amount | None) -> Price:
    """The list price with `percent` off every rate."""
    if not percent:
        return listed
    share, rates = 1 - percent.fraction / 100, listed.per_million

    def less(rate: Amount) -> Amount:
        return rounded_down(rate.fraction * share, _RATE_PLACES)

    return replace(
        listed,
        id=_id_of(listed.id, percent),
        per_million=Rates(
            less(rates.input),
            rates.output and less(rates.output),
            rates.cache_read and less(rates.cache_read),
            {ttl: less(rate) for ttl, rate in rates.cache_write.items()},
        ),
        unit_rates={meter: less(rate) for meter, rate in (listed.unit_rates or {}).items()} or UNSET,
        list_price_id=listed.id,
        discount_percent=percent,
    )


def _id_of(list_price_id: str, percent: Amount) -> str:
    """The list price's id with the percentage added to its random part, so no two of them are the same."""
    head, tail = list_price_id[:-_RANDOM_DIGITS], int(list_price_id[-_RANDOM_DIGITS:], 16)
    tail += int(percent.fraction * 10**PERCENT_PLACES)
    return f"{head}{tail % 16**_RANDOM_DIGITS:0{_RANDOM_DIGITS}x}"
