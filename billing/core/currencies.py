"""The only place where money is rounded: to a currency's smallest unit."""

import math
from fractions import Fraction

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_positive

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
    """Round to the nearest, and halves away from zero."""
    exact = value.fraction if isinstance(value, Amount) else value
    units = math.floor(abs(exact) * 10**places + Fraction(1, 2))
    return from_units(units if exact >= 0 else -units, places)


def rounded_down(value: Amount | Fraction, places: int) -> Amount:
    exact = value.fraction if isinstance(value, Amount) else value
    return from_units(math.floor(exact * 10**places), places)


def percent_of(amount: Amount, percent: Amount, currency: str) -> Amount:
    return rounded(amount.fraction * percent.fraction / 100, currency)


def amount_text(amount: Amount, currency: str) -> str:
    """Format with the currency's decimals, or more if the amount has more."""
    places = max(decimal_places(currency), len(str(amount).partition(".")[2]))
    return f"{Amount(str(amount)).decimal:,.{places}f}"


def money_text(amount: Amount, currency: str) -> str:
    return f"{amount_text(amount, currency)} {currency}"


def from_units(units: int, places: int) -> Amount:
    return Amount(f"{units}E-{places}")


def checked_payable(amount: Amount, currency: str, param: str) -> Amount:
    """Return the amount if it is positive and a whole number of the currency's smallest unit."""
    if checked_positive(amount, param) != rounded(amount, currency):
        places = decimal_places(currency)
        raise InvalidInputError.of(param, f"is {amount}, but {currency} has {places} decimals.")
    return amount
