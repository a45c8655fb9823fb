import re
from collections.abc import Iterable
from decimal import Context, Decimal, Inexact, InvalidOperation
from fractions import Fraction
from functools import total_ordering
from typing import Self

# Python's default context would round at 28 digits without a word. This one has room, and raises.
_EXACT = Context(prec=100, traps=[Inexact, InvalidOperation])
_NUMBER = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?")
_WHOLE_DIGITS = 15
_DECIMAL_PLACES = 18


@total_ordering
class Amount:
    """An exact quantity of money. It mixes with no float, and nothing that it does rounds."""

    __slots__ = ("decimal",)

    def __init__(self, value: Decimal | str | int = 0) -> None:
        self.decimal = Decimal(value)

    @classmethod
    def parse(cls, value: object) -> Self:
        """Read an amount that somebody sent, or raise `ValueError`."""
        if not isinstance(value, str | int | Decimal) or not _NUMBER.fullmatch(text := str(value).strip()):
            raise ValueError('Expected an amount such as "1.25", with a point and no other signs')
        amount = cls(text)
        if amount.decimal < 0:
            raise ValueError("Expected an amount that is not negative")
        whole, _, fraction = str(amount).partition(".")
        if len(whole) > _WHOLE_DIGITS or len(fraction) > _DECIMAL_PLACES:
            raise ValueError(
                f"Expected at most {_WHOLE_DIGITS} digits before the point and {_DECIMAL_PLACES} after"
            )
        return amount

    @staticmethod
    def sum(amounts: Iterable["Amount"]) -> "Amount":
        return sum(amounts, Amount())

    @staticmethod
    def sum_of_products(pairs: Iterable[tuple["Amount", int]]) -> "Amount":
        """The sum of each amount times its count, without making an `Amount` for each step."""
        total = Amount()
        for amount, count in pairs:
            total.decimal = _EXACT.fma(amount.decimal, count, total.decimal)
        return total

    @property
    def fraction(self) -> Fraction:
        """The amount as a fraction, for proportions that no decimal holds exactly."""
        return Fraction(self.decimal)

    def __neg__(self) -> "Amount":
        return Amount(_EXACT.minus(self.decimal))

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(_EXACT.add(self.decimal, other.decimal))

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(_EXACT.subtract(self.decimal, other.decimal))

    def __mul__(self, other: "Amount") -> "Amount":
        return Amount(_EXACT.multiply(self.decimal, other.decimal))

    def __floordiv__(self, other: "Amount") -> int:
        return int(_EXACT.divide_int(self.decimal, other.decimal))

    def __lt__(self, other: "Amount") -> bool:
        return self.decimal < other.decimal

    def per_million(self, tokens: int) -> "Amount":
        """What `tokens` cost if a million cost this much."""
        return Amount(_EXACT.multiply(self.decimal, tokens).scaleb(-6, _EXACT))

    def __bool__(self) -> bool:
        return bool(self.decimal)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Amount) and self.decimal == other.decimal

    def __hash__(self) -> int:
        return hash(self.decimal)

    def __str__(self) -> str:
        return f"{_EXACT.normalize(self.decimal):f}" if self.decimal else "0"  # no negative zero

    def __repr__(self) -> str:
        return f"Amount('{self}')"


def encode_amount(value: object) -> str:
    """A msgspec `enc_hook`."""
    if not isinstance(value, Amount):
        raise NotImplementedError(type(value))
    return str(value)


def decode_amount(_type: type, value: object) -> Amount:
    """A msgspec `dec_hook` for what somebody sent."""
    return Amount.parse(value)


def restore_amount(_type: type, value: str) -> Amount:
    """A msgspec `dec_hook` for what we wrote, which may have more digits than input may."""
    return Amount(value)
