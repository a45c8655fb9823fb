from decimal import Decimal

import msgspec
import pytest

from saltgate.billing.core.amounts import Amount, decode_amount
from saltgate.billing.prices.rate_card import RateCard
from saltgate.billing.prices.schemas import Rates
from saltgate.billing.prices.tokens import Tokens
from saltgate.billing.prices.usage import Usage
from tests.support.server import RATES


@pytest.mark.parametrize(
    ("tokens", "cost"),
    [
        (Tokens(uncached=104, cache_read=896, output=10), "0.0002436"),
        (Tokens(uncached=8, cache_write={"1h": 400, "5m": 592}), "0.001548"),
        (Tokens(cache_read=1), "0.0000001"),
        (Tokens(uncached=10**8), "100"),
        (Tokens(), "0"),
    ],
)
def test_costs(tokens, cost):
    rates = RateCard(msgspec.convert(RATES, Rates, dec_hook=decode_amount).by_meter())
    assert str(rates.cost(Usage.of(tokens))) == cost


def test_the_smallest_cost_shows_in_the_largest_balance():
    balance = Amount(10**15) - Amount("0.000000000000000001").per_million(1)
    assert str(balance) == "999999999999999.999999999999999999999999"


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("1.50", "1.5"),
        (" 2 ", "2"),
        (".5", "0.5"),
        ("1e-3", "0.001"),
        ("-0", "0"),
        (3, "3"),
        (Decimal("0.1"), "0.1"),
    ],
)
def test_spellings_that_are_read(given, read):
    assert str(Amount.parse(given)) == read


@pytest.mark.parametrize(
    "given",
    ["", "1,5", "$1", "1_000", "NaN", "Infinity", "-1", "1e15", "1e-19", "1e999999", "١", 0.1, True, None],  # noqa: RUF001
)
def test_spellings_that_are_refused(given):
    with pytest.raises(ValueError, match="Expected"):
        Amount.parse(given)
