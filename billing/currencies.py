"""The only place where money is rounded: to a currency's smallest unit."""

import math
from fractions import Fraction

from billing.amounts import Amount
from billing.errors import InvalidInputError
from billing.fields import checked_positive

# ISO 4217's minor units, where they are not 2. Babel's are for display, and change between its releases.
_UNUSUAL_PLACES = {
    **dict.fromkeys(("BIF", "CLP", "DJF", "GNF", "ISK", "JPY", "KMF", "KRW", "PYG"), 0),
    **dict.fromkeys(("RWF", "UGX", "UYI", "VND", "VUV", "XAF", "XOF", "XPF"), 0),
    **dict.fromkeys(("BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"), 3),
    **dict.fromkeys(("CLF", "UYW"), 4),
}


def decimal_places(currency: str) -> int:
    return _UNUSUAL_PLACES.get(currency, 2)


def rounded(value: Amount | Fraction, currency: str) -> Amount:
    return rounded_to(value, decimal_places(currency))


def rounded_to(value: Amount | Fraction, places: int) -> Amount:
    """To the nearest, and halves away from zero."""
    exact = value.fraction if isinstance(value, Amount) else value
    units = math.floor(abs(exact) * 10**places + Fraction(1, 2))
    return from_units(units if exact >= 0 else -units, places)


def rounded_down(amount: Amount, places: int) -> Amount:
    return from_units(math.floor(amount.fraction * 10**places), places)


def percent_of(amount: Amount, percent: Amount, currency: str) -> Amount:
    return rounded(amount.fraction * percent.fraction / 100, currency)


def from_units(units: int, places: int) -> Amount:
    return Amount(f"{units}E-{places}")


def checked_payable(amount: Amount, currency: str, param: str) -> Amount:
    """An amount that can change hands."""
    if checked_positive(amount, param) != rounded(amount, currency):
        places = decimal_places(currency)
        raise InvalidInputError(f"'{param}' is {amount}, but {currency} has {places} decimals.", param=param)
    return amount
