import re
from datetime import UTC, date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from saltgate.admin_ui import charts
from saltgate.admin_ui.charts import Chart, with_top_series
from saltgate.admin_ui.formats import change_text, exact_text, money_text, percent_text
from saltgate.admin_ui.groups import rankings
from saltgate.admin_ui.periods import query_for
from saltgate.billing.core.amounts import Amount
from saltgate.billing.metering.reports import totals_of
from saltgate.billing.metering.summary import GroupSums, UsageGroup, UsageSummary
from saltgate.billing.prices.tokens import Tokens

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


def test_a_part_of_a_month_is_not_named_as_the_whole():
    def names(first, last):
        filters = {"range": "custom", "from": first, "through": last, "bucket": "month"}
        return [label for label, _ in Chart("Cost", query_for(filters, datetime.now(UTC), UTC)).rows]

    assert names(date(2027, 1, 25), date(2027, 3, 1)) == [
        "25\N{EN DASH}31 January 2027",
        "February 2027",
        "1 March 2027",
    ]
    assert names(date(2027, 2, 3), date(2027, 2, 9)) == ["3\N{EN DASH}9 February 2027"]
    assert names(date(2027, 2, 1), date(2027, 2, 28)) == ["February 2027"]


def test_a_share_is_rounded_neither_to_none_nor_to_all():
    assert list(map(percent_text, (0, 0.0004, 0.9996, 1))) == ["0.0%", "<0.1%", ">99.9%", "100.0%"]
    changes = [
        change_text(*pair) for pair in ((3, 2), (0, 2), (2, 2), (2, 0), (Amount("0.1"), Amount("0.4")))
    ]
    assert changes == ["Up 50.0%", "Down 100.0%", "Unchanged", "Up", "Down 75.0%"]


def test_a_list_that_is_cut_short_keeps_every_currency_and_its_sum():
    groups = [
        UsageGroup(currency, GroupSums(1, Tokens(), Amount(cost)))
        for currency, costs in (("JPY", (900, 800, 700, 600)), ("USD", (3, 2, 1)))
        for cost in costs
    ]
    yen, dollars = rankings(UsageSummary(None, None, totals_of([]), None, groups), 2)
    assert (yen.largest, yen.others, yen.rest.current) == (
        groups[:2],
        2,
        GroupSums(2, Tokens(), Amount(1300)),
    )
    assert (dollars.largest, dollars.rest) == (groups[4:], None)


def test_no_browser_may_restore_a_filter_over_other_figures():
    templates = Path(charts.__file__).with_name("templates").rglob("*.html")
    forms = [form for path in templates for form in re.findall(r"<form [^>]*>", path.read_text())]
    filters = [form for form in forms if 'method="get"' in form]
    assert filters
    assert [form for form in filters if 'autocomplete="off"' not in form] == []
