"""Conversions to and from Stripe's whole units, whose size is not always that of ISO 4217."""

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import from_units, rounded_down

_NO_DECIMALS = {
    *("BIF", "CLP", "DJF", "GNF", "JPY", "KMF", "KRW", "MGA"),
    *("PYG", "RWF", "VND", "VUV", "XAF", "XOF", "XPF"),
}
_THREE_DECIMALS = {"BHD", "JOD", "KWD", "OMR", "TND"}


def to_stripe(amount: Amount, currency: str) -> int:
    return int(rounded_down(amount, _places(currency)).decimal.scaleb(_places(currency)))


def from_stripe(units: int, currency: str) -> Amount:
    return from_units(units, _places(currency.upper()))


def chargeable(amount: Amount, currency: str) -> Amount:
    """Round down to what Stripe can charge: no third decimal, even in a currency that has one."""
    return rounded_down(amount, min(_places(currency), 2))


def covering(amount: Amount, currency: str) -> Amount:
    """The least that Stripe can charge which pays all of `amount`."""
    return -chargeable(-amount, currency)


def _places(currency: str) -> int:
    return 0 if currency in _NO_DECIMALS else 3 if currency in _THREE_DECIMALS else 2
