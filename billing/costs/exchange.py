"""Exchange rates that the operator gives with a report. Without one, nothing is converted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.fields import checked_currency, checked_positive
from saltgate.billing.costs.schemas import Cost

_MOST_DIGITS = 12  # a rate times a cost times a count must fit the digits of an `Amount`


@dataclass(frozen=True)
class Exchange:
    """For some currencies, another currency and what one unit is worth in it."""

    rates: Mapping[str, tuple[str, Amount]] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Iterable[str]) -> Self:
        """Reads rates such as EUR:USD:1.08, with commas or spaces between them."""
        parsed = [_parsed(text) for text in ",".join(given).replace(",", " ").split()]
        rates = {source: (target, rate) for source, target, rate in parsed}
        if len(rates) < len(parsed) or any(target in rates for target, _ in rates.values()):
            problem = "must convert each currency once, and into one that is not converted itself."
            raise InvalidInputError.of("exchange", problem)
        return cls(rates)

    @property
    def texts(self) -> list[str]:
        return [f"{source}:{target}:{rate}" for source, (target, rate) in self.rates.items()]

    def of(self, currency: str) -> tuple[str, Amount]:
        """The currency in which amounts of `currency` are reported, and the factor."""
        return self.rates.get(currency, (currency, Amount(1)))

    def cost(self, cost: Cost) -> Cost:
        currency, rate = self.of(cost.currency)
        per_million, per_hour = cost.per_million and cost.per_million.times(rate), cost.per_hour
        return replace(
            cost, currency=currency, per_million=per_million, per_hour=per_hour and per_hour * rate
        )


def _parsed(text: str) -> tuple[str, str, Amount]:
    try:
        source, target, number = text.split(":")
        rate = checked_positive(Amount.parse(number), "exchange")
        currencies = checked_currency(source), checked_currency(target)
    except (ValueError, InvalidInputError):
        problem = f"takes rates such as EUR:USD:1.08, for 1.08 dollars to the euro; not {text[:80]!r}."
        raise InvalidInputError.of("exchange", problem) from None
    if len(str(rate).replace(".", "")) > _MOST_DIGITS:
        raise InvalidInputError.of("exchange", f"takes rates of at most {_MOST_DIGITS} digits.")
    return *currencies, rate
