"""The bands of a plan's discount: their rules, and how forms and commands write them."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import checked_payable, money_text
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_percent
from saltgate.billing.core.store.transaction import Transaction


class DiscountBand(Struct, frozen=True, forbid_unknown_fields=True):
    """A percentage off, once a month's usage beyond promotional and included credit reaches `from_usage`."""

    from_usage: Amount
    percent: Amount


DiscountBands = Annotated[list[DiscountBand], Meta(max_length=10)]
DiscountMode = Literal["graduated", "volume"]


def check_bands(tx: Transaction, bands: Sequence[DiscountBand], currency: str) -> None:
    """Check the bands after the first, which starts at 0."""
    for lower, band in pairwise(bands):
        if band.from_usage <= lower.from_usage:
            problem = f"must each start above the one before, and above 0; {band.from_usage} does not."
            raise InvalidInputError.of("discount_bands", problem)
        start = money_text(checked_payable(band.from_usage, currency, "discount_bands"), currency)
        if checked_percent(band.percent, "discount_bands") <= lower.percent:
            message = f"The discount from {start} is {band.percent}%, and below that it is {lower.percent}%."
            tx.warn("discount_does_not_rise", message)


def parse_band(text: str) -> DiscountBand:
    """Read "1000: 5%", or raise `ValueError`."""
    start, _, percent = text.partition(":")
    try:
        return DiscountBand(Amount.parse(start), Amount.parse(percent.strip().removesuffix("%")))
    except ValueError:
        raise ValueError(f'Expected a band such as "1000: 5%", not {text.strip()!r}') from None


def format_bands(bands: Iterable[DiscountBand]) -> str:
    return "\n".join(f"{one.from_usage}: {one.percent}%" for one in bands)
