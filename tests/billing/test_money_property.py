"""Random histories, checked with plain fractions against a model and hledger. MONEY_SEEDS tries more."""

import os
from collections import Counter
from datetime import timedelta
from fractions import Fraction
from itertools import cycle
from typing import get_args

import pytest

from saltgate.billing.accounting.ageing import ageing_report
from saltgate.billing.accounting.balances import balance_report
from saltgate.billing.accounting.figures import Figure
from saltgate.billing.accounting.query import ReportQuery, amounts_of
from saltgate.billing.accounting.summary import Summary, month_summary
from saltgate.billing.invoices.listing import InvoiceFilter, invoice_totals
from saltgate.billing.invoices.owed import amount_owed
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries
from tests.support.hledger import Hledger
from tests.support.money_history import History
from tests.support.money_model import PLACES, SIGNS, name_of
from tests.support.reports import exported, exported_rows
from tests.support.sweeps import databases_in_turn

FORMATS = "csv", "jsonl", "parquet"
FIELDS = Summary.__struct_fields__[3:]
AGES = {"not_due": 0, "days_1_30": 30, "days_31_60": 60, "days_61_90": 90, "over_90": 10**4}
SIDES = {
    "assets:receivable": ("receivable", 1),
    "liabilities:customer_credit": ("customer_credit", -1),
    "assets:uninvoiced_usage": ("uninvoiced_usage", 1),
    "liabilities:promotional_credit": ("uninvoiced_promotions", -1),
}


def total(values):
    return sum(Fraction(str(value)) for value in values)


def without_zeros(amounts):
    return {key: amount for key, amount in amounts.items() if amount}


def figures(rows, key="tenant_id"):
    """The amounts in a report's rows, by row and name."""
    found = {(getattr(row, key), name): one.fraction for row in rows for name, one in amounts_of(row).items()}
    return without_zeros(found)


def summed(rows, *key, column="amount"):
    """The sums of an export's column."""
    sums = Counter()
    for row in rows:
        sums[tuple(row[name] for name in key)] += Fraction(str(row[column]))
    return without_zeros(sums)


@databases_in_turn
@pytest.mark.parametrize("seed", range(int(os.environ.get("MONEY_SEEDS", "2"))))
async def test_the_books_add_up(books, missing, seed):
    history = History(books, f"{seed} {books.url[:6]}")
    await history.run(100)
    await check_what_is_owed_now(books, history)
    issued = await history.finish()
    await check_what_is_owed_now(books, history)
    assert sorted(one.number for one in issued) == [f"INV-{number + 1:06}" for number in range(len(issued))]
    live = [one for one in issued if one.status != "void"]
    await check_usage(books, history, live)
    for customer in history.customers.values():
        theirs = [one for one in live if one.tenant_id == customer.id]
        check_lines(history, customer, theirs)
        await check_ledger(books, customer, theirs)

    journal = await exported(books, "journal", "hledger")
    in_hledger, months = (
        Hledger(missing).balances(journal),
        range(history.first_month, history.months.of(books.now) + 1),
    )
    last_in_journal = max(month for month, _, _ in in_hledger)
    for month, file_format in zip(months, cycle(FORMATS)):
        summary = await books.do(month_summary, ReportQuery(month=name_of(month)))
        assert summary == history.summaries.get(month, summary)
        check_summary(history, month, summary)
        check_journal(history, summary, in_hledger, min(summary.month, last_in_journal))
        await check_exports(books, history, summary, file_format)
        await check_ageing(books, history, summary)
    await books.assert_reconciled()


async def check_usage(books, history, live):
    usage = await books.export("usage", "jsonl")
    assert sorted(row["request_id"] for row in usage) == sorted(record.id for record in history.records)
    assert {row["invoice_number"] for row in usage if row["cost"] != "0"} <= {one.number for one in live}
    for invoice in live:
        its = [row for row in usage if row["invoice_number"] == invoice.number]
        assert total(row["cost"] for row in its) == invoice.usage_cost.fraction
        for name in ("uncached", "cache_read", "cache_write", "output"):
            billed = sum(line.quantity for line in invoice.lines if line.meter == name)
            assert sum(row[f"{name}_tokens"] for row in its) == billed


def check_lines(history, customer, invoices):
    """However the months were cut into invoices, those bill what the terms say."""
    billed, percent = Counter(), total([customer.caller.tenant.tax_percent or 0])
    for invoice in invoices:
        assert total(line.amount for line in invoice.lines) == invoice.total.fraction
        assert {line.amount.fraction % customer.unit for line in invoice.lines} <= {0}
        assert invoice.tax.fraction == customer.rounded(invoice.subtotal.fraction * percent / 100)
        for line in invoice.lines:
            billed[line.kind] += line.amount.fraction
    last_closed = history.months.of(history.books.now - timedelta(minutes=15)) - 1
    expected = customer.lines(history.months, history.first_month, last_closed)
    assert total(one.usage_cost for one in invoices) == expected["usage"]
    for kind in ("fee", "one_off", "recurring"):
        assert billed[kind] == expected[kind], kind
    # These follow from the usage as its lines were rounded, and as it was shared out among months.
    roundings = sum(line.kind == "usage" for one in invoices for line in one.lines) + len(customer.usage)
    for kind in () if billed["promotion"] else ("included_credit", "discount", "minimum", "commitment"):
        assert abs(billed[kind] - expected[kind]) <= roundings * customer.unit, kind


async def check_ledger(books, customer, invoices):
    theirs = [one for one in await books.all(ledger_entries, LedgerEntry) if one.tenant_id == customer.id]
    accounts = Counter()
    for entry in theirs:
        accounts.update({entry.credit: entry.amount.fraction, entry.debit: -entry.amount.fraction})
    balance = Fraction(await books.balance(customer.caller))
    assert balance + sum(amount for name, amount in accounts.items() if name != "tenant") == 0
    entered = customer.between(None, books.now + timedelta(1))
    assert balance == entered["uninvoiced_promotions"] - entered["balance"] - entered["uninvoiced_usage"]
    remaining = total(one.amount_remaining for one in invoices)
    assert not remaining or remaining < entered["balance"] + customer.unit
    billed = entered["billed"] - entered["voided"] - entered["credited"]
    for file_format in (*FORMATS, "focus"):
        for dataset, column, expected in (
            ("usage", "cost", entered["usage"]),
            ("invoices", "amount", billed),
        ):
            rows = await books.export(dataset, file_format, tenant_id=customer.id)
            assert total(row["BilledCost" if file_format == "focus" else column] for row in rows) == expected


async def check_what_is_owed_now(books, history):
    """The reports agree with each tenant's own page."""
    balances = figures((await books.do(balance_report, ReportQuery())).data)
    unpaid = (await books.do(ageing_report, ReportQuery())).invoices
    for tenant_id, customer in history.customers.items():
        owed = await books.do(amount_owed, tenant_id)
        its = Counter({name: amount for (whose, name), amount in balances.items() if whose == tenant_id})
        assert its["ledger_balance"] == owed.balance.fraction
        assert its["balance"] == (owed.unpaid - owed.funds).fraction
        assert (
            total(one.amount_remaining for one in unpaid if one.tenant_id == tenant_id)
            == owed.unpaid.fraction
        )
        if customer.is_punctual:
            assert its["uninvoiced_promotions"] - its["promotions_spent"] == owed.promotional_credit.fraction


def check_summary(history, month, summary):
    start, end = history.months.end(month - 1), history.months.end(month)
    assert (summary.start, summary.end) == (start, end)
    found, expected, totals = figures(summary.data), {}, Counter()
    for tenant_id, customer in history.customers.items():
        moved, closing = customer.between(start, end), customer.between(None, end)
        usage, promoted = closing["uninvoiced_usage"], closing["uninvoiced_promotions"]
        credit, spent = max(-closing["balance"], 0), found.get((tenant_id, "promotions_spent"), 0)
        assert 0 <= spent <= min(usage, promoted)
        row = {name: moved[name] for name in (*SIGNS, "tax", "usage")} | {
            "opening_balance": customer.between(None, start)["balance"],
            "closing_balance": closing["balance"],
            "receivable": max(closing["balance"], 0),
            "customer_credit": credit,
            "uninvoiced_usage": usage,
            "uninvoiced_promotions": promoted,
            "promotions_spent": spent,
            "unused_credit": max(credit - usage + spent, 0),
        }
        expected |= {(tenant_id, name): amount for name, amount in row.items()}
        totals.update({(customer.currency, name): amount for name, amount in row.items()})
    assert found == without_zeros(expected)
    assert figures(summary.totals, "currency") == without_zeros(totals)
    for row in summary.totals:
        moves = sum(sign * getattr(row, name).fraction for name, sign in SIGNS.items())
        assert row.opening_balance.fraction + moves == row.closing_balance.fraction


def check_journal(history, summary, in_hledger, month):
    """hledger's balances at the month's end are the summary's, and so is what the month added to them."""
    found = figures(summary.data)
    for tenant_id, customer in history.customers.items():
        for account, (name, sign) in SIDES.items():
            balance = in_hledger.get((month, f"{account}:{tenant_id}", customer.currency), 0)
            assert sign * balance == found.get((tenant_id, name), 0)
    before, totals = (
        name_of(history.months.of(summary.start) - 1),
        Counter(figures(summary.totals, "currency")),
    )
    for currency in PLACES if month == summary.month else ():
        expected = {
            "assets:cash": totals[currency, "paid"]
            - totals[currency, "reversed"]
            - totals[currency, "refunded"],
            "expenses:write_offs": totals[currency, "written_off"],
            "liabilities:tax": -totals[currency, "tax"],
            "revenue:usage": -totals[currency, "usage"],
        }
        for account, amount in expected.items():
            ends = [in_hledger.get((one, account, currency), 0) for one in (before, month)]
            assert ends[1] - ends[0] == amount, account


async def check_exports(books, history, summary, file_format):
    async def rows(report, **query):
        return await exported_rows(books, report, file_format, **{"month": summary.month} | query)

    def expected(**signs):
        sums = {(one,): sum(found[one, name] * signs[name] for name in signs) for one in history.customers}
        return without_zeros(sums)

    found = Counter(figures(summary.data))
    in_file = {
        (row["tenant_id"], name): Fraction(str(row[name])) for row in await rows("summary") for name in FIELDS
    }
    assert without_zeros(in_file) == dict(found)
    assert summed(await rows("balances"), "tenant_id", column="balance") == expected(closing_balance=1)
    assert summed(await rows("payments"), "tenant_id") == expected(paid=1, reversed=-1, refunded=-1)
    postings = await rows("journal")
    assert summed(postings, "transaction_id") == {}
    owed = (row for row in postings if row["account"].startswith(tuple(SIDES)[:2]))
    assert summed(owed, "tenant_id") == expected(closing_balance=1)
    figure = history.chance.choice(get_args(Figure))
    span = {} if figure in (*SIGNS, "tax", "usage") else {"month": None, "end": summary.end}
    behind = summed(await rows("movements", figure=figure, **span), "tenant_id")
    assert behind == expected(**{"closing_balance" if figure == "balance" else figure: 1})
    totals, listed = Counter(figures(summary.totals, "currency")), Counter()
    for one in await books.do(invoice_totals, InvoiceFilter(month=summary.month)):
        listed[one.currency, "billed"] = (one.invoices.total + one.void.total).fraction
        listed[one.currency, "credited"] = one.credit_notes.total.fraction
    assert without_zeros(listed) == {key: totals[key] for key in totals if key[1] in ("billed", "credited")}


async def check_ageing(books, history, summary):
    """The ageing at the month's end has the invoices as they were seen then."""
    ageing, expected = await books.do(ageing_report, ReportQuery(month=summary.month)), Counter()
    for invoice in [[], *(seen for at, seen in history.states if at < summary.end)][-1]:
        if invoice.status == "finalized":
            overdue = min(summary.end, books.now) - invoice.due_at
            age = next(age for age, days in AGES.items() if overdue < timedelta(days))
            expected[invoice.tenant_id, age] += invoice.amount_remaining.fraction
    found = figures(ageing.data)
    assert {key: amount for key, amount in found.items() if key[1] in AGES} == expected
    assert {one.tenant_id: one.total for one in ageing.data if one.total} == {
        one.tenant_id: one.receivable for one in summary.data if one.receivable
    }
