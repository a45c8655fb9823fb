import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.closing import close_months
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.drafts import discard_draft, preview_invoice
from saltgate.billing.invoices.issuing import finalize_invoice, void_invoice
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.invoices.review import refresh_draft
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.operations.tenants import update_tenant
from tests.support.books import amounts

MILLION = 10**6
FEBRUARY = "2027-02-01T00:15:00Z"


async def test_a_line_for_each_class_ttl_tier_and_price(books, use):
    await books.post(
        use(uncached=MILLION, cache_read=4 * MILLION, cache_write={"1h": MILLION, "5m": MILLION})
    )
    await books.post(replace(use(uncached=MILLION), tier="flex"))
    books.advance(minutes=1)
    await books.post(books.record(use.caller, await books.price({"input": "2"}), uncached=MILLION))
    preview = await books.do(preview_invoice, use.caller.tenant.id)
    invoice = await books.invoice(use.caller)
    assert [
        (one.description, one.quantity, str(one.unit_price), str(one.amount)) for one in invoice.lines
    ] == [
        ("m, input", MILLION, "1", "1"),
        ("m, cache read", 4 * MILLION, "0.1", "0.4"),
        ("m, cache write 5m", MILLION, "1.25", "1.25"),
        ("m, cache write 1h", MILLION, "2", "2"),
        ("m, input, flex", MILLION, "0.5", "0.5"),
        ("m, input", MILLION, "2", "2"),
    ]
    assert (preview.lines, invoice.number, invoice.total) == (invoice.lines, "INV-000001", Amount("7.15"))
    savings = invoice.cache_savings
    assert list(map(str, (savings.by_reads, savings.write_premiums, savings.net))) == ["3.6", "1.25", "2.35"]


async def test_a_million_at_one_and_a_million_at_two_are_three_on_two_lines(books, use):
    await books.post(use(uncached=MILLION))
    await books.post(books.record(use.caller, await books.price({"input": "2"}), uncached=MILLION))
    invoice = await books.invoice(use.caller)
    assert (amounts(invoice), invoice.total) == ([("usage", "1"), ("usage", "2")], Amount(3))


async def test_many_tiny_costs_are_rounded_once(books, use):
    await books.post(*(use(cache_read=1000) for _ in range(100)))
    assert amounts(await books.invoice(use.caller)) == [("usage", "0.01")]


@pytest.mark.parametrize(
    ("currency", "usage", "tax"),
    [
        ("USD", "123.46", "28.4"),
        ("JPY", "123", "28"),
        ("HUF", "123.46", "28.4"),
        ("KWD", "123.457", "28.395"),
    ],
)
async def test_rounding_and_tax_follow_the_currency(books, currency, usage, tax):
    caller = await books.caller(currency, tax_percent=Amount(23))
    await books.post(books.record(caller, await books.price(currency=currency), uncached=123_456_500))
    invoice = await books.invoice(caller)
    assert amounts(invoice) == [("usage", usage), ("tax", tax)]
    assert await books.balance(caller) == str(-invoice.total)
    await books.assert_reconciled()


async def test_a_month_ends_at_midnight_in_the_billing_time_zone(books, use):
    await books.send(update_settings, timezone="Asia/Kathmandu")
    midnight = datetime(2027, 1, 31, 18, 15, tzinfo=UTC)
    await books.post(
        use(midnight - timedelta(microseconds=1), uncached=MILLION), use(midnight, output=MILLION)
    )
    assert await books.close("2027-01-31T18:29:59Z") == []
    [january] = await books.close("2027-01-31T18:30:00Z")
    assert (amounts(january), january.period_end, january.status) == ([("usage", "1")], midnight, "finalized")
    [february] = await books.close("2027-03-01T00:00:00Z")
    assert (amounts(february), february.period_start) == ([("usage", "5")], midnight)


async def test_replicas_close_a_month_once_with_no_gap_in_the_numbers(books):
    price = await books.price()
    await books.post(*[books.record(await books.caller(), price, output=MILLION) for _ in range(4)])
    books.now = datetime.fromisoformat(FEBRUARY)
    replicas = [Database(books.url, books.database.clock) for _ in range(3)]
    made = await asyncio.gather(*map(close_months, replicas))
    await asyncio.gather(*(replica.close() for replica in replicas))
    numbers = sorted([(await books.do(get_invoice, one)).number for some in made for one in some])
    assert numbers == [f"INV-00000{number}" for number in (1, 2, 3, 4)]
    await books.assert_reconciled()


async def test_two_drafts_at_once_are_one_invoice_with_one_number(books, use):
    await books.post(use(output=MILLION))
    drafts = await asyncio.gather(books.draft(use.caller), books.draft(use.caller))
    finals = await asyncio.gather(*(books.do(finalize_invoice, draft.id) for draft in drafts))
    assert {(one.id, one.number) for one in finals} == {(drafts[0].id, "INV-000001")}
    with pytest.raises(ConflictError, match="nothing to invoice"):
        await books.draft(use.caller)


async def test_a_finalization_that_fails_uses_no_number(books, use):
    async def fail(tx, invoice_id):
        await finalize_invoice(tx, invoice_id)
        raise ZeroDivisionError

    await books.post(use(output=MILLION))
    with pytest.raises(ZeroDivisionError):
        await books.do(fail, (await books.draft(use.caller)).id)
    assert (await books.invoice(use.caller)).number == "INV-000001"


async def test_months_catch_up_after_downtime_and_late_usage_goes_on_the_next(books, use):
    january = books.now
    await books.post(use(uncached=MILLION), use(january + timedelta(days=60), uncached=3 * MILLION))
    first, third = await books.close("2027-04-02T00:00:00Z")
    assert [(one.period_end.month, str(one.total)) for one in (first, third)] == [(2, "1"), (4, "3")]
    await books.post(use(january, output=MILLION))
    [fourth] = await books.close("2027-05-02T00:00:00Z")
    assert (amounts(fourth), fourth.lines[0].period_start) == ([("usage", "5")], january)
    assert await books.do(get_invoice, first.id) == first


async def test_a_month_can_end_in_drafts(books, use):
    await books.send(update_settings, finalize_automatically=False)
    await books.post(use(output=MILLION))
    [draft] = await books.close(FEBRUARY)
    await books.send(update_tenant, draft.tenant_id, legal_name="Acme GmbH")
    assert (draft.status, draft.number) == ("draft", None)
    await books.do(refresh_draft, draft.id)
    assert (await books.do(finalize_invoice, draft.id)).buyer.name == "Acme GmbH"


async def test_until_rounds_down_and_cannot_be_in_the_future(books, use):
    await books.post(use(uncached=MILLION), use(books.now + timedelta(minutes=16), output=MILLION))
    books.advance(hours=1)
    with pytest.raises(InvalidInputError, match="future"):
        await books.draft(use.caller, until="2027-01-16T00:00:00Z")
    assert amounts(await books.draft(use.caller, until="2027-01-15T12:29:00Z")) == [("usage", "1")]
    assert amounts(await books.draft(use.caller)) == [("usage", "5")]


@pytest.mark.parametrize(
    "statement",
    ["UPDATE invoices SET total = '0'", "UPDATE invoices SET lines = '[]'", "DELETE FROM invoices"],
)
async def test_the_database_itself_refuses_to_change_a_finalized_invoice(books, use, statement):
    await books.post(use(output=MILLION))
    await books.invoice(use.caller)
    with pytest.raises(IntegrityError):
        await books.do(lambda tx: tx.connection.execute(text(statement)))


async def test_what_is_discarded_or_void_goes_on_the_next_invoice(books, use):
    await books.post(use(output=MILLION))
    await books.do(discard_draft, (await books.draft(use.caller)).id)
    first = await books.invoice(use.caller)
    with pytest.raises(ConflictError, match="no draft"):
        await books.do(discard_draft, first.id)
    assert (await books.do(void_invoice, first.id)).number == "INV-000001"
    second = await books.invoice(use.caller)
    assert (second.number, second.lines, await books.balance(use.caller)) == ("INV-000002", first.lines, "-5")


async def test_payments_and_credit_notes_settle_an_invoice_and_any_excess_pays_the_next(books):
    caller, price = await books.caller(tax_percent=Amount(23)), await books.price()
    await books.post(books.record(caller, price, uncached=10 * MILLION))
    invoice = await books.invoice(caller)
    for _ in range(2):
        partly = await books.send(pay_invoice, invoice.id, amount="10", reference="wire")
    assert (partly.status, str(partly.amount_remaining)) == ("finalized", "2.3")
    with pytest.raises(InvalidInputError, match=r"Only 12\.3"):
        await books.send(create_credit_note, invoice.id, reason="Outage", amount="13")
    notes = [
        await books.send(create_credit_note, invoice.id, reason="Outage", amount="4.1") for _ in range(3)
    ]
    assert [(one.number, str(one.tax)) for one in notes] == [
        ("CN-000001", "0.77"),
        ("CN-000002", "0.76"),
        ("CN-000003", "0.77"),
    ]
    assert (await books.do(get_invoice, invoice.id)).status == "paid"
    with pytest.raises(ConflictError, match="has credit notes"):
        await books.do(void_invoice, invoice.id)
    await books.post(books.record(caller, price, uncached=10 * MILLION))
    following = await books.invoice(caller)
    assert (str(following.paid_from_balance), str(following.amount_due)) == ("10", "2.3")
    assert await books.balance(caller) == "-2.3"


async def test_money_on_the_balance_pays_open_invoices_oldest_first(books, use):
    async def remaining():
        return [str((await books.do(get_invoice, one.id)).amount_remaining) for one in invoices]

    tenant_id, invoices = use.caller.tenant.id, []
    for _ in range(3):
        await books.post(use(output=MILLION))
        invoices.append(await books.invoice(use.caller))
    await books.send(pay_invoice, invoices[2].id, amount="7")
    assert await remaining() == ["3", "5", "0"]
    for _ in range(2):
        await books.send(create_credit_note, invoices[2].id, reason="Outage", amount="1", reference="ticket")
    assert await remaining() == ["2", "5", "0"]
    await books.send(add_promotion, tenant_id, amount="50", reference="r", expires_at="2030-01-01T00:00:00Z")
    with pytest.raises(ConflictError, match="owes 7"):
        await books.send(update_tenant, tenant_id, billing="prepaid")
    await books.send(credit_tenant, tenant_id, amount="7", reference="wire")
    assert await remaining() == ["0", "0", "0"]
    await books.send(update_tenant, tenant_id, billing="prepaid")


async def test_what_was_paid_of_a_void_invoice_pays_the_one_that_replaces_it(books, use):
    await books.post(use(output=MILLION))
    await books.do(void_invoice, (await books.send(pay_invoice, (await books.invoice(use.caller)).id)).id)
    assert ((await books.invoice(use.caller)).status, await books.balance(use.caller)) == ("paid", "0")


async def test_statements_follow_on_in_whatever_order_they_are_issued(books):
    await books.send(update_settings, finalize_automatically=False)
    caller, price = await books.caller(billing="prepaid"), await books.price()
    await books.send(credit_tenant, caller.tenant.id, amount="100", reference="wire")
    for days, millions in ((0, 10), (31, 20)):
        await books.post(
            books.record(caller, price, books.now + timedelta(days), uncached=millions * MILLION)
        )
    drafts = await books.close("2027-03-02T00:00:00Z")
    february, january = [await books.do(finalize_invoice, one.id) for one in reversed(drafts)]
    await books.do(void_invoice, january.id)
    statements = [
        one.statement for one in (january, await books.invoice(caller, until=january.period_end), february)
    ]
    assert [f"{one.opening_balance} {one.closing_balance}" for one in statements] == ["0 90", "0 90", "90 70"]


async def test_a_prepaid_tenant_gets_statements_that_follow_on(books):
    caller, price = await books.caller(billing="prepaid"), await books.price()
    statements = []
    for reference, end in (("first", FEBRUARY), ("second", "2027-03-01T00:15:00Z")):
        await books.send(credit_tenant, caller.tenant.id, amount="20", reference=reference)
        await books.post(books.record(caller, price, output=MILLION + 1))
        statements += await books.close(end)
    balances = [
        (str(one.statement.opening_balance), str(one.statement.closing_balance)) for one in statements
    ]
    assert balances == [("0", "15"), ("15", "30")]
    assert {(one.status, str(one.amount_due)) for one in statements} == {("paid", "0")}
    assert await books.balance(caller) == "30"


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("UPDATE usage_rollups SET invoice_id = NULL", ["bills 1000000 output tokens"]),
        ("UPDATE invoices SET status = 'void'", ["which is void or missing", "tax_covered is 5, not 0"]),
        ("UPDATE document_numbers SET last = 2 WHERE series = 'invoice'", ["break at 2"]),
    ],
    ids=range(3),
)
async def test_reconcile_names_damage_to_invoices(books, use, damage, named):
    await books.post(use(output=MILLION))
    await books.invoice(use.caller)
    await books.do(lambda tx: tx.connection.execute(text(damage)))
    differences = (await reconcile(books.database)).differences
    assert all(words in difference for words, difference in zip(named, differences, strict=True))
