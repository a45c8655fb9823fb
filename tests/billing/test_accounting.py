"""Worked examples of the reports. A million input tokens cost 1."""

import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from sqlalchemy import Engine, column, event, select, table, text

from saltgate import migrations
from saltgate.billing.accounting.ageing import ageing_report
from saltgate.billing.accounting.balances import balance_report
from saltgate.billing.accounting.movements import list_movements
from saltgate.billing.accounting.query import ReportQuery, amounts_of
from saltgate.billing.accounting.summary import month_summary
from saltgate.billing.accounting.usage_totals import update_usage_totals
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError, NotFoundError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.reversing import reverse_payment, reverse_promotion
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice, write_off
from saltgate.billing.ledger.payments import PaymentEntry, enter_payment
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.workers.jobs import expire_due_promotions
from tests.support.books import Books
from tests.support.hledger import Hledger
from tests.support.reports import exported, exported_rows

MILLION = 10**6
FEBRUARY = datetime(2027, 2, 1, tzinfo=UTC)


async def total_of(books, report, **query):
    [total] = (await books.do(report, ReportQuery(**query))).totals
    return {name: str(amount) for name, amount in amounts_of(total).items() if amount}


async def test_a_month_keeps_its_figures_and_corrections_count_when_they_are_made(books, use):
    tenant_id = use.caller.tenant.id
    await books.send(update_tenant, tenant_id, tax_percent="25")
    await books.post(use(uncached=100 * MILLION))
    first = await books.invoice(use.caller)
    typo = await books.send(credit_tenant, tenant_id, amount="1425", reference="wire")
    january = {"billed": "125", "paid": "1425", "closing_balance": "-1300", "tax": "25", "usage": "100"}
    january |= {"customer_credit": "1300", "unused_credit": "1300"}
    assert await total_of(books, month_summary) == january

    books.now = FEBRUARY
    await books.post(use(FEBRUARY - timedelta(days=1), uncached=20 * MILLION))
    await books.send(reverse_payment, typo.id, reason="Typo")
    await books.do(void_invoice, first.id)
    second = await books.invoice(use.caller)
    await books.send(pay_invoice, second.id, amount="30")
    await books.send(create_credit_note, second.id, amount="10", reason="Outage")
    await books.send(write_off, tenant_id, amount="4", reference="ticket")
    await books.do(enter_payment, tenant_id, PaymentEntry("refund", Amount(-3), "re_1", "stripe"))
    assert await total_of(books, month_summary, month="2027-01") == january
    assert await total_of(books, month_summary) == {
        "opening_balance": "-1300",
        "billed": "150",
        "voided": "125",
        "paid": "30",
        "reversed": "1425",
        "refunded": "3",
        "credited": "10",
        "written_off": "4",
        "closing_balance": "109",
        "tax": "3",
        "usage": "20",
        "receivable": "109",
    }
    assert await total_of(books, ageing_report) == {"not_due": "106", "on_no_invoice": "3", "total": "109"}
    payments = await exported_rows(books, "payments", month="2027-02")
    assert [(row["kind"], row["amount"]) for row in payments] == [
        *(("credit", "-1425"), ("payment", "30"), ("refund", "-3"))
    ]


async def test_unused_credit_is_money_less_the_usage_that_no_promotion_pays_for(books, use):
    async def promote(amount, end):
        return await books.send(add_promotion, tenant_id, amount=amount, reference=amount, expires_at=end)

    async def spent_and_unused(**query):
        total = await total_of(books, balance_report, **query)
        return total.get("promotions_spent"), total["unused_credit"]

    tenant_id = use.caller.tenant.id
    await books.send(credit_tenant, tenant_id, amount="100", reference="wire")
    await books.post(use(uncached=10 * MILLION))
    books.advance(days=1)
    await promote("20", FEBRUARY)
    mistake = await promote("50", FEBRUARY + timedelta(days=9))
    assert await spent_and_unused() == (None, "90")  # they pay for no earlier usage
    await books.post(use(uncached=7 * MILLION))
    books.now = FEBRUARY + timedelta(hours=1)
    await books.post(use(uncached=5 * MILLION))
    for _ in range(2):  # whether or not the expiry has been entered
        assert await spent_and_unused() == ("12", "90")
        await expire_due_promotions(books.database)
    await books.send(reverse_promotion, mistake.id, reason="Wrong tenant")
    assert await spent_and_unused() == ("7", "85")
    assert await spent_and_unused(month="2027-01") == ("7", "90")


async def test_a_new_time_zone_moves_no_payment_to_another_month(books, use):
    books.now = FEBRUARY - timedelta(hours=1)
    await books.send(credit_tenant, use.caller.tenant.id, amount="5", reference="wire")
    books.advance(days=3)
    await books.send(update_settings, timezone="Asia/Tokyo")
    assert (await total_of(books, month_summary, month="2027-01"))["paid"] == "5"


async def test_an_invoice_ages_from_the_moment_that_it_is_overdue(books, use):
    await books.post(use(uncached=9 * MILLION))
    invoice = await books.invoice(use.caller)
    ages = "not_due", "days_1_30", "days_31_60", "days_61_90", "over_90"
    for step, (before, after) in enumerate(pairwise(ages)):
        for age, moment in ((before, -1), (after, 0)):
            books.now = invoice.due_at + timedelta(days=30 * step, seconds=moment)
            assert await total_of(books, ageing_report) == {age: "9", "total": "9"}
    [row] = await exported_rows(books, "receivables", age="over_90")
    assert (row["number"], row["days_overdue"], row["amount_remaining"]) == (invoice.number, 91, "9")
    assert await exported_rows(books, "receivables", age="not_due") == []
    await books.send(pay_invoice, invoice.id)
    assert (await books.do(ageing_report, ReportQuery())).data == []
    assert await total_of(books, ageing_report, month="2027-02") == {"days_1_30": "9", "total": "9"}


async def test_the_pages_of_movements_have_each_row_of_the_export_once(books, use):
    for day in range(3):
        await books.post(use(uncached=MILLION), use(uncached=MILLION))
        await books.post(use(uncached=day * MILLION))
        await books.do(void_invoice, (await books.invoice(use.caller)).id)
        books.advance(days=9)
    query, pages = ReportQuery(figure="uninvoiced_usage"), []
    while not pages or pages[-1].next_cursor:
        cursor = pages[-1].next_cursor if pages else None
        pages.append(await list_movements(books.database, query, PageRequest(2, cursor)))
        assert pages[-1].totals == {"USD": Amount(9)}
    rows = await exported_rows(books, "movements", figure="uninvoiced_usage")
    assert [one.id for page in pages for one in page.data] == [row["id"] for row in reversed(rows)]
    assert [row["amount"] for row in rows if row["kind"] == "usage"] == ["2", "3", "4"]
    assert len(rows) == 9


async def test_no_name_or_reference_changes_what_the_journal_says(books, use, missing):
    hledger, tenant_id = Hledger(missing), use.caller.tenant.id
    price = await books.price({"input": "0.000000000000000001"})
    await books.post(books.record(use.caller, price, uncached=1))
    await books.send(credit_tenant, tenant_id, amount="1.001", reference="x ; date:1999-01-01, tenant:other")
    names = {
        "* (1) A | B  ; date:1999-01-01": "* (1) A / B , date:1999-01-01",
        "Å\N{NO-BREAK SPACE} assets:cash  9 USD": "Å assets:cash 9 USD",
    }
    for name, shown in names.items():
        await books.send(update_tenant, tenant_id, name=name)
        rows = hledger.rows(await exported(books, "journal", "hledger"), "print")
        assert {(row["date"], row["comment"]) for row in rows} == {("2027-01-15", f"tenant:{tenant_id}")}
        assert {row["description"] for row in rows} == {
            f"{shown} | Usage",
            f"{shown} | Credit x , date:1999-01-01, tenant:other",
        }
    await books.send(update_tenant, tenant_id, name="=1+1")
    assert {row["tenant_name"] for row in await exported_rows(books, "journal", "csv")} == {"'=1+1"}


async def test_a_months_journal_opens_with_the_balances_before_it(books, use, missing):
    tenant_id = use.caller.tenant.id
    await books.post(use(uncached=8 * MILLION + 1))
    await books.invoice(use.caller)
    await books.post(use(uncached=1))
    books.now = FEBRUARY
    await books.send(credit_tenant, tenant_id, amount="10", reference="wire")
    balances = Hledger(missing).balances(await exported(books, "journal", "hledger", month="2027-02"))
    assert {account: amount * MILLION for (_, account, _), amount in balances.items()} == {
        "assets:cash": 10 * MILLION,
        f"assets:uninvoiced_usage:{tenant_id}": 1,
        f"liabilities:customer_credit:{tenant_id}": -2 * MILLION,
        "equity:opening_balances": -8 * MILLION - 1,
    }


@pytest.mark.parametrize(
    ("report", "file_format", "query", "error"),
    [
        ("summary", "csv", {"month": "2027-13"}, "'month' must be a month such as 2027-01"),
        ("summary", "csv", {"month": "2027-02"}, "'month' is 2027-02, which has not begun"),
        ("summary", "csv", {"end": FEBRUARY}, "'to' does not apply to a month's summary"),
        ("summary", "hledger", {}, "only for the journal"),
        ("balances", "csv", {"start": FEBRUARY}, "'from' does not apply"),
        ("journal", "csv", {"month": "2027-01", "start": FEBRUARY}, "either a month or dates"),
        ("journal", "csv", {"currency": "dollars"}, "currency"),
        ("payments", "csv", {"tenant_id": "ten_1"}, "There is no tenant"),
    ],
)
@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
async def test_a_filter_that_cannot_apply_is_refused(books, report, file_format, query, error):
    with pytest.raises((InvalidInputError, NotFoundError), match=error):
        await exported(books, report, file_format, **query)


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
async def test_no_report_reads_usage_entries_beyond_a_range_of_time(books, use):
    def note(_connection, _cursor, statement, parameters, *_):
        if "FROM ledger_entries" in statement:
            statements[statement] = parameters

    await books.post(use(uncached=MILLION))
    await books.send(add_promotion, use.caller.tenant.id, amount="5", reference="r", expires_at=FEBRUARY)
    books.advance(days=1)
    await update_usage_totals(books.database)
    statements = {}
    event.listen(Engine, "before_cursor_execute", note)
    try:
        for report in ("summary", "ageing", "balances", "movements", "journal"):
            for tenant_id in (None, use.caller.tenant.id):
                await exported(books, report, "csv", tenant_id=tenant_id, month="2027-01")
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    async with books.database.read() as tx:
        plans = [
            await tx.connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", at)
            for sql, at in statements.items()
        ]
    steps = {row.detail for plan in plans for row in plan if " ledger_entries" in row.detail}
    assert len(steps) > 3
    assert [step for step in steps if not re.search(r"not_usage|\bid>\?", step)] == []


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
async def test_invoices_that_were_voided_before_an_upgrade_age_as_they_did(books, use, new_database_url):
    await books.send(credit_tenant, use.caller.tenant.id, amount="12", reference="wire")
    made = []
    for cost in (10, 30):
        await books.post(use(uncached=cost * MILLION))
        made.append(await books.invoice(use.caller))
    await books.send(pay_invoice, made[1].id, amount="5", reference="part")
    books.now = FEBRUARY
    for invoice in reversed(made):
        await books.do(void_invoice, invoice.id)

    old = Books(new_database_url())
    old.now = FEBRUARY
    await migrations.upgrade(old.database, "0026")
    async with books.database.read() as source, old.database.write() as tx:
        for name in ("tenants", "ledger_entries", "invoices", "audit_events"):
            kept = await tx.connection.scalars(
                text("SELECT name FROM pragma_table_info(:name)"), {"name": name}
            )
            columns = table(name, *map(column, kept))
            rows = (await source.connection.execute(select(columns))).mappings().all()
            await tx.connection.execute(columns.insert(), rows)
    await migrations.upgrade(old.database)
    found = await total_of(old, ageing_report, month="2027-01"), await total_of(old, balance_report)
    await old.database.close()
    assert found == ({"not_due": "23", "total": "23"}, await total_of(books, balance_report))
