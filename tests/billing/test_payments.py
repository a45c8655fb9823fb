"""Whatever is entered by mistake can be reversed, and a tenant owes one amount."""

import asyncio
import runpy
from datetime import timedelta
from pathlib import Path

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.exc import IntegrityError

from saltgate import migrations
from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.accounts.plans import create_plan
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.invoices.credit_notes import create_credit_note, reverse_credit_note
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.documents.service import document_content
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.owed import amount_owed
from saltgate.billing.invoices.repository import change_state, get_invoice
from saltgate.billing.invoices.reversing import reverse_payment, reverse_promotion
from saltgate.billing.invoices.schemas import Invoice, NewCreditNote, NewPayment
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice, write_off
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.payments import (
    Payment,
    PaymentFilter,
    list_payments,
    payment_totals,
    payments,
    payments_of,
)
from saltgate.billing.ledger.promotions import NewPromotion, add_promotion
from saltgate.billing.ledger.schemas import NewCredit, NewReversal, NewWriteOff
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox.alerts import Alert, alerts

TYPO = NewReversal("Mistyped")


class Account:
    """A tenant whose usage costs what a test says."""

    def __init__(self, books, caller, price):
        self.books, self.caller, self.price, self.id = books, caller, price, caller.tenant.id

    async def use(self, cost):
        tokens = int(Amount(cost).fraction * 10**6)
        await self.books.post(self.books.record(self.caller, self.price, uncached=tokens))

    async def bill(self, cost):
        await self.use(cost)
        return await self.books.invoice(self.caller)

    async def pay(self, invoice, amount, reference="wire"):
        await self.books.send(pay_invoice, invoice.id, amount=amount, reference=reference)
        return (await self.books.do(payments_of, self.id))[0]

    async def credit(self, amount, reference):
        return await self.books.send(credit_tenant, self.id, amount=amount, reference=reference)

    async def remaining(self, *invoices):
        return [str((await self.books.do(get_invoice, one.id)).amount_remaining) for one in invoices]


@pytest.fixture
async def open_account(books):
    price = await books.price()

    async def open_one(**terms):
        return Account(books, await books.caller(**terms), price)

    yield open_one
    await books.assert_reconciled()


@pytest.fixture
async def account(open_account):
    return await open_account()


async def warnings_of(books, job, *arguments):
    async with books.database.write() as tx:
        await job(tx, *arguments)
    return {one.kind: one.message for one in tx.warnings}


async def test_1425_for_14_25_is_warned_of_and_its_reversal_reopens_all_that_it_paid(books, account):
    first, other = await account.bill("14.25"), await account.bill("50")
    warned = await warnings_of(books, pay_invoice, first.id, NewPayment(Amount(1425), "wire"))
    assert "1,425.00 USD is more than the 14.25 USD" in warned["overpayment"]
    later = await account.bill("7")
    assert (later.due_at, await account.remaining(first, other, later)) == (None, ["0", "0", "0"])

    [wrong] = await books.do(payments_of, account.id)
    with pytest.raises(InvalidInputError, match="reason"):
        await books.send(reverse_payment, wrong.id, reason=" ")
    twice = await asyncio.gather(
        *(books.do(reverse_payment, wrong.id, TYPO) for _ in range(2)), return_exceptions=True
    )
    [reversal], [refusal] = (
        [one for one in twice if isinstance(one, ConflictError) == is_error] for is_error in (False, True)
    )
    assert (str(reversal.amount), reversal.reverses_id) == ("-1425", wrong.id)
    assert "already reversed" in str(refusal)
    with pytest.raises(ConflictError, match="itself a reversal"):
        await books.do(reverse_payment, reversal.id, TYPO)
    assert await account.remaining(first, other, later) == ["14.25", "50", "7"]
    assert await books.balance(account.caller) == "-71.25"
    later = await books.do(get_invoice, later.id)
    assert (later.status, later.paid_at, later.due_at) == ("finalized", None, books.now + timedelta(days=30))
    with pytest.raises(IntegrityError, match="never changes"):
        await books.do(change_state, later, due_at=books.now)
    [event] = [one for one in await books.all(audit_events, AuditEvent) if one.action == "payment.reverse"]
    assert event.details == {"amount": "1425", "reference": "wire", "reason": "Mistyped"}

    for _ in range(2):
        right = await account.pay(first, "14.25")
    assert (right.reference, await books.balance(account.caller)) == ("wire", "-57")
    await books.do(reverse_payment, right.id, TYPO)
    assert list(await warnings_of(books, pay_invoice, first.id, NewPayment(Amount("14.25"), "wire"))) == [
        "reversed_before"
    ]


async def test_a_reversed_credit_reopens_its_own_invoice_and_unspent_money_then_pays(books, account):
    first, second = await account.bill("50"), await account.bill("50")
    wrong, _ = await account.credit("50", "wrong"), await account.credit("70", "right")
    await books.do(reverse_payment, wrong.id, TYPO)
    assert await account.remaining(first, second) == ["30", "0"]


async def test_what_is_owed_again_is_whole_cents(books, account):
    invoice, wrong = await account.bill("10"), await account.credit("4.005", "wrong")
    await account.credit("5.995", "right")
    await books.do(reverse_payment, wrong.id, TYPO)
    assert await account.remaining(invoice) == ["4.01"]


@pytest.mark.parametrize("was_let_in", [False, True])
async def test_a_reversal_brings_back_only_the_suspension_that_the_payment_ended(books, account, was_let_in):
    await books.send(update_settings, days_to_pay=1, suspend_after_days_overdue=1)
    invoice = await account.bill("5")
    books.advance(days=3)
    await process_overdue(books.database)
    if was_let_in:
        await books.do(set_suspended, account.id, suspended=False)
    books.advance(hours=1)
    payment = await account.pay(invoice, "5")
    assert not (await books.tenant(account.caller)).suspended_at
    assert ("suspension" in await warnings_of(books, reverse_payment, payment.id, TYPO)) != was_let_in
    await process_overdue(books.database)
    assert (await books.tenant(account.caller)).suspension_cause == (None if was_let_in else "overdue")
    assert str((await books.do(amount_owed, account.id)).overdue) == "5"
    await account.pay(invoice, "5")
    assert not (await books.tenant(account.caller)).suspended_at


async def test_a_reversed_promotion_leaves_the_cap_and_the_tax_cover_as_without_it(books, open_account):
    account = await open_account(billing="prepaid", tax_percent=Amount(25))
    await account.credit("100", "paid")
    new = NewPromotion(Amount(1000), "welcome", books.now + timedelta(days=9))
    promotion, statement = await books.do(add_promotion, account.id, new), await account.bill("30")
    await account.use("8")
    warned = await warnings_of(books, reverse_promotion, promotion.id, TYPO)
    assert "30.00 USD of it is on drafts or invoices" in warned["promotion_invoiced"]
    assert str((await books.tenant(account.caller)).left_to_spend) == "72"
    with pytest.raises(ConflictError, match="already reversed"):
        await books.do(reverse_promotion, promotion.id, TYPO)
    await books.do(void_invoice, statement.id)
    assert str((await books.tenant(account.caller)).left_to_spend) == "42"
    right = await books.send(
        add_promotion, account.id, amount="10", reference="welcome", expires_at=new.expires_at
    )
    assert str((await books.tenant(account.caller)).left_to_spend) == "52"
    await books.do(reverse_promotion, right.id, TYPO)
    assert str((await books.invoice(account.caller)).total) == "47.5"


async def test_a_credit_note_is_reversed_by_a_numbered_note_with_its_tax(books, open_account):
    account = await open_account(tax_percent=Amount(25))
    invoice, other = await account.bill("80"), await account.bill("8")
    await account.pay(invoice, "30")
    note = await books.send(create_credit_note, invoice.id, reason="Outage", reference="t-1")
    assert await account.remaining(invoice, other) == ["0", "0"]
    reversal = await books.do(reverse_credit_note, note.id, TYPO)
    assert (reversal.number, str(reversal.total), str(reversal.tax)) == ("CN-000002", "-100", "-20")
    document = await books.do(document_content, reversal)
    assert (document.title, dict(document.facts)["Reverses"]) == (
        "Credit note reversal",
        "CN-000001 of 15 Jan 2027",
    )
    assert await account.remaining(invoice, other) == ["70", "10"]
    for one, cause in ((note, "already reversed, by CN-000002"), (reversal, "itself a reversal")):
        with pytest.raises(ConflictError, match=cause):
            await books.do(reverse_credit_note, one.id, TYPO)
    right = await books.send(create_credit_note, invoice.id, reason="Outage", reference="t-1", amount="10")
    assert (str(right.tax), await account.remaining(invoice)) == ("2", ["60"])
    await books.do(reverse_credit_note, right.id, TYPO)
    await books.do(void_invoice, invoice.id)
    assert (await account.remaining(other), await books.balance(account.caller)) == (["0"], "-60")


async def test_a_write_off_and_the_note_that_replaced_it_are_reversed_in_turn(books, account):
    async def state():
        return (await books.do(get_invoice, invoice.id)).settled_as, await books.balance(account.caller)

    invoice = await account.bill("40")
    entry = await books.send(write_off, account.id, reference="bad debt")
    assert await state() == ("written_off", "0")
    note = await books.send(create_credit_note, invoice.id, reason="Bad debt")
    assert await state() == ("credited", "0")
    with pytest.raises(ConflictError, match="Reverse the note first"):
        await books.do(reverse_payment, entry.id, TYPO)
    await books.do(reverse_credit_note, note.id, TYPO)
    assert await state() == ("written_off", "0")
    await books.do(reverse_payment, entry.id, TYPO)
    assert await state() == (None, "-40")


async def test_a_reference_that_is_used_again_says_for_what(books, account):
    invoice, other, end = await account.bill("90"), await account.bill("9"), books.now + timedelta(days=1)
    for job, subject, new, used_for in [
        (
            pay_invoice,
            invoice,
            lambda amount: NewPayment(amount, "a"),
            "a payment of 3.00 USD for INV-000001",
        ),
        (credit_tenant, account, lambda amount: NewCredit(amount, "b"), "a credit of 3.00 USD"),
        (write_off, account, lambda amount: NewWriteOff("c", amount), "a write-off of 3.00 USD"),
        (add_promotion, account, lambda amount: NewPromotion(amount, "d", end), "a promotion of 3.00 USD"),
        (
            create_credit_note,
            invoice,
            lambda amount: NewCreditNote("x", amount, "e"),
            "CN-000001, a credit note of 3.00 USD",
        ),
    ]:
        assert await warnings_of(books, job, subject.id, new(Amount(3))) == {}
        assert used_for in (await warnings_of(books, job, subject.id, new(Amount(3))))["repeated"]
        with pytest.raises(ConflictError, match=f"already used for {used_for}"):
            await books.do(job, subject.id, new(Amount(4)))
    assert await books.balance(account.caller) == "-84"
    warned = await warnings_of(books, pay_invoice, other.id, NewPayment(None, "a"))
    assert "also used for a payment of 3.00 USD for INV-000001" in warned["reference_used"]
    assert list(await warnings_of(books, pay_invoice, other.id, NewPayment())) == ["repeated"]


async def test_an_invoice_shows_one_amount_due_and_how_it_came_about(books, account):
    await account.credit("5", "advance")
    invoice = await account.bill("70.25")
    await account.pay(invoice, "30")
    await books.send(create_credit_note, invoice.id, reason="Outage", amount="10")
    assert invoice_content(await books.do(get_invoice, invoice.id)).totals == [
        ("Total", "70.25 USD"),
        ("Paid from balance", "-5.00 USD"),
        ("Payment, 15 Jan 2027", "-30.00 USD"),
        ("Credit note CN-000001, 15 Jan 2027", "-10.00 USD"),
        ("Amount due", "25.25 USD"),
    ]


async def test_a_statement_beyond_the_funds_is_owed_like_an_invoice(books, open_account):
    await books.send(update_settings, suspend_after_days_overdue=0)
    account = await open_account(billing="prepaid")
    await account.credit("78.86", "paid")
    books.advance(hours=1)
    statement = await account.bill("97.87")
    owed = await books.do(amount_owed, account.id)
    amounts = statement.amount_due, statement.amount_remaining, -statement.statement.closing_balance
    assert {*amounts, owed.total, owed.unpaid, -owed.balance} == {Amount("19.01")}
    assert (statement.status, invoice_content(statement).totals[-1]) == (
        "finalized",
        ("Amount due", "19.01 USD"),
    )
    books.advance(days=31)
    await process_overdue(books.database)
    assert [one.data["amount_remaining"] for one in await books.all(alerts, Alert)] == ["19.01"] * 3
    await account.credit("50", "more")
    tenant = await books.tenant(account.caller)
    assert (await account.remaining(statement), tenant.suspended_at, str(tenant.left_to_spend)) == (
        ["0"],
        None,
        "30.99",
    )


async def test_the_upgrade_finds_what_settled_old_invoices_and_opens_overdrawn_statements(
    books, account, open_account
):
    first, second, prepaid = (
        await account.bill("14.25"),
        await account.bill("50"),
        await open_account(billing="prepaid"),
    )
    books.advance(hours=1)
    await books.send(create_credit_note, second.id, reason="Outage", amount="10")
    await account.pay(second, "1", reference=None)
    wrong = await account.pay(first, "1425", "in_1")
    await prepaid.credit("78.86", "paid")
    statement = await prepaid.bill("97.87")
    expected = (
        await books.all(payments, Payment),
        [one.settlements for one in await books.all(invoices, Invoice)],
    )

    [file] = Path(migrations.__file__).parent.glob("versions/*_payments_settlements.py")

    def fill(connection):
        with Operations.context(MigrationContext.configure(connection)):
            for tenant in (account, prepaid):
                runpy.run_path(file)["_fill"](tenant.id, statement.due_at)

    async with books.database.write() as tx:  # as the release left them
        await tx.delete(payments)
        await tx.update(invoices, settlements=[], settled_as=None, status="paid", amount_remaining=Amount())
        await tx.connection.run_sync(fill)
    assert (
        await books.all(payments, Payment),
        [one.settlements for one in await books.all(invoices, Invoice)],
    ) == expected
    assert str((await books.do(amount_owed, prepaid.id)).unpaid) == "19.01"
    await books.do(reverse_payment, wrong.id, TYPO)
    assert await account.remaining(first, second) == ["14.25", "39"]


async def test_the_balance_the_unpaid_invoices_and_the_next_one_add_up(books, open_account):
    plan = await books.send(create_plan, name="Team", monthly_fee="31", discount_percent="10")
    account = await open_account(plan_id=plan.id, tax_percent=Amount(25))
    await account.pay(await account.bill("100"), "12.5")
    await account.use("20")
    await books.draft(account.caller)
    books.advance(days=2)
    await account.use("40.004")
    books.advance(hours=1)
    await books.send(
        add_promotion, account.id, amount="7", reference="a", expires_at=books.now + timedelta(1)
    )
    owed = await books.do(amount_owed, account.id)
    assert [str(one) for one in (owed.unpaid, owed.drafts, owed.promotional_credit)] == ["100", "22.5", "7"]
    assert owed.total == owed.not_in_balance + owed.promotional_credit - owed.balance
    assert owed.total == Amount("122.5") + (await books.draft(account.caller)).total


async def test_payments_are_listed_and_totalled_by_billing_month(books, account):
    await books.send(update_settings, timezone="Asia/Tokyo")
    wrong = await account.pay(await account.bill("50"), "30")
    await books.send(write_off, account.id, amount="1", reference="a")
    books.advance(days=16, hours=4)  # 1 February in Tokyo
    await books.do(reverse_payment, wrong.id, TYPO)
    await account.credit("3", "b")
    for month, kind, amounts, total in [
        (None, None, ["3", "-30", "30"], 3),
        ("2027-01", None, ["30"], 30),
        ("2027-02", "payment", ["-30"], -30),
        (None, "write_off", ["1"], 1),
    ]:
        which = await books.do(PaymentFilter(account.id, kind).in_month, month)
        assert [
            str(one.amount) for one in (await books.do(list_payments, PageRequest(), which)).data
        ] == amounts
        assert await books.do(payment_totals, which) == {"USD": Amount(total)}
    with pytest.raises(InvalidInputError, match="such as 2027-01"):
        await books.do(PaymentFilter().in_month, "2027-13")
