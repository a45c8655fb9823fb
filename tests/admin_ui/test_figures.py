from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest

from saltgate.admin_ui.charts import Chart, with_top_series
from saltgate.admin_ui.formats import exact_text, money_text
from saltgate.admin_ui.periods import query_for
from saltgate.billing.core.amounts import Amount

MINUS = "\N{MINUS SIGN}"


@pytest.mark.parametrize(
    ("amount", "currency", "rounded", "exact"),
    [
        ("0", "USD", "$0.00", "$0.00"),
        ("1234.565", "USD", "$1,234.57", "$1,234.565"),
        ("-0.0002436", "EUR", f"{MINUS}€0.00024", f"{MINUS}€0.0002436"),
        ("1E-9", "USD", "$0.000000001", "$0.000000001"),
        ("999999999999.995", "USD", "$1,000,000,000,000.00", "$999,999,999,999.995"),
        ("1500.5", "JPY", "¥1,501", "¥1,500.5"),
        ("2", "KWD", "KWD\xa02.000", "KWD\xa02.000"),
    ],
)
def test_money_is_never_shown_as_nothing_unless_it_is(amount, currency, rounded, exact):
    assert (money_text(Amount(amount), currency), exact_text(Amount(amount), currency)) == (rounded, exact)


def test_the_hour_that_comes_twice_has_two_bars():
    day = date(2027, 10, 31)
    query = query_for(
        {"range": "custom", "from": day, "through": day}, datetime.now(UTC), ZoneInfo("Europe/Paris")
    )
    labels = [label for label, _ in Chart("Tokens", query).rows]
    assert (len(set(labels)), labels[2:4]) == (25, ["31 Oct, 02:00 CEST", "31 Oct, 02:00 CET"])


def test_small_series_are_drawn_as_one_and_none_is_lost():
    query = query_for({"range": "7d"}, datetime.now(UTC), UTC)
    chart = with_top_series(
        Chart("Tokens", query), ((f"t{size}", query.start, size) for size in range(1, 21))
    )
    assert list(chart.series) == [*(f"t{size}" for size in range(20, 13, -1)), "13 others"]
    assert sum(values[query.start] for values in chart.series.values()) == sum(range(21))
    assert len(set(chart.colours.values())) == 8
