"""What is left to spend is really left, and what goes beyond it is owed until an operator writes it off."""

from datetime import timedelta

import pytest

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.promotions import list_promotions
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.invoices.settling import credit_tenant, write_off
from saltgate.billing.ledger.promotions import add_promotion
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.workers.jobs import expire_due_promotions
from saltgate.billing.workers.spending_alerts import SpendingMonitor
from tests.support.books import amounts

MILLION = 10**6
FEBRUARY = "2027-02-01T00:15:00Z"


async def prepaid(books, credit, **terms):
    caller = await books.caller(billing="prepaid", **terms)
    await books.send(credit_tenant, caller.tenant.id, amount=credit, reference="paid")
    return caller


async def promote(books, caller, amount, hours=1):
    end = books.now + timedelta(hours=hours)
    await books.send(add_promotion, caller.tenant.id, amount=amount, reference=str(hours), expires_at=end)


async def left(books, caller):
    return str((await books.tenant(caller)).left_to_spend)


async def test_what_is_left_has_room_for_its_tax_whatever_is_invoiced_or_voided(books):
    caller = await prepaid(books, "110", tax_percent=Amount(25), low_balance=Amount(10))
    price = await books.price()
    assert await left(books, caller) == "88"
    await books.post(books.record(caller, price, uncached=80 * MILLION))
    await SpendingMonitor(books.database).check([caller])
    assert [one.data["left"] for one in await books.all(alerts, Alert)] == ["8"]
    statement = await books.invoice(caller)
    assert (await left(books, caller), await books.balance(caller)) == ("8", "10")
    await books.do(void_invoice, statement.id)
    assert await left(books, caller) == "8"
    await books.post(books.record(caller, price, uncached=8 * MILLION))
    await books.close(FEBRUARY)
    assert (await left(books, caller), await books.balance(caller)) == ("0", "0")
    await books.assert_reconciled()


async def test_promotional_credit_bears_no_tax_and_a_credit_limit_does(books):
    caller, price = await books.caller(credit_limit=Amount(110), tax_percent=Amount(25)), await books.price()
    await promote(books, caller, "20")
    assert await left(books, caller) == "108"
    await books.post(books.record(caller, price, uncached=5 * MILLION))
    books.advance(hours=1)
    await expire_due_promotions(books.database)
    assert await left(books, caller) == "88"
    await books.post(books.record(caller, price, uncached=88 * MILLION))
    assert [str(one.total) for one in await books.close(FEBRUARY)] == ["110"]
    await books.assert_reconciled()


@pytest.mark.parametrize(("cost", "promoted", "balance"), [(4, "-4", "5"), (9, "-9", "5"), (12, "-10", "3")])
async def test_promotions_pay_for_usage_that_is_recorded_after_they_expired(books, cost, promoted, balance):
    caller, price = await prepaid(books, "5"), await books.price()
    await promote(books, caller, "6", hours=1)
    await promote(books, caller, "4", hours=2)
    record = books.record(caller, price, uncached=cost * MILLION)
    books.advance(hours=3)
    await expire_due_promotions(books.database)
    for _ in range(2):
        await books.post(record)
    assert await books.balance(caller) == await left(books, caller) == balance
    assert not any(one.remaining for one in await books.do(list_promotions, caller.tenant.id))
    await books.post(books.record(caller, price, uncached=MILLION))
    [statement] = await books.close(FEBRUARY)
    assert amounts(statement) == [("usage", str(cost + 1)), ("promotion", promoted)]
    assert str(statement.statement.closing_balance) == await books.balance(caller) == str(int(balance) - 1)
    await books.assert_reconciled()


async def test_neither_rounding_up_nor_late_usage_is_written_off(books):
    caller, price = await prepaid(books, "0.005"), await books.price()
    late = books.record(caller, price, uncached=9 * MILLION)
    await books.post(books.record(caller, price, uncached=5000))
    await books.close(FEBRUARY)
    assert await books.balance(caller) == "-0.005"
    await books.post(late)
    assert (await books.balance(caller), await left(books, caller)) == ("-9.005", "0")
    assert "write_off" not in {one.kind for one in await books.all(ledger_entries, LedgerEntry)}


async def test_an_operator_writes_off_a_debt_once_for_each_reference_and_no_more_than_is_owed(books, use):
    tenant_id = use.caller.tenant.id
    await books.post(use(output=MILLION))
    invoice = await books.invoice(use.caller)
    books.advance(hours=1)
    await promote(books, use.caller, "50")
    with pytest.raises(InvalidInputError, match=r"At most 5\.00 USD"):
        await books.send(write_off, tenant_id, amount="5.01", reference="a")
    with pytest.raises(InvalidInputError, match="amount"):
        await books.send(write_off, tenant_id, amount="0", reference="a")
    first, again = [await books.send(write_off, tenant_id, amount="2", reference="a") for _ in range(2)]
    assert (first, first.debit) == (again, "write_offs")
    assert str((await books.do(get_invoice, invoice.id)).amount_remaining) == "3"
    with pytest.raises(ConflictError, match="already used for a write-off of 2"):
        await books.send(write_off, tenant_id, amount="1", reference="a")
    assert str((await books.send(write_off, tenant_id, reference="b")).amount) == "3"
    with pytest.raises(ConflictError, match="owes nothing"):
        await books.send(write_off, tenant_id, reference="c")
    events = [
        one.details for one in await books.all(audit_events, AuditEvent) if one.action == "debt.write_off"
    ]
    assert events == [{"reference": "a", "amount": "2"}, {"reference": "b", "amount": "3"}]
    assert await books.balance(use.caller) == "50"
    await books.assert_reconciled()


@pytest.mark.parametrize(("paid", "balance"), [(None, "0"), ("30", "30")])
async def test_a_credit_note_takes_the_place_of_a_write_off_and_returns_only_what_was_paid(
    books, paid, balance
):
    caller, price = await books.caller(tax_percent=Amount(25)), await books.price()
    await books.post(books.record(caller, price, uncached=80 * MILLION))
    invoice = await books.invoice(caller)
    if paid:
        await books.send(credit_tenant, caller.tenant.id, amount=paid, reference="wire")
    await books.send(write_off, caller.tenant.id, reference="a")
    for amount in ("60", "40"):
        await books.send(create_credit_note, invoice.id, amount=amount, reason="bad debt")
    assert await books.balance(caller) == balance
    await books.assert_reconciled()


async def test_a_write_off_ends_no_suspension(books, use):
    await books.send(update_settings, days_to_pay=1, suspend_after_days_overdue=1)
    await books.post(use(output=MILLION))
    await books.invoice(use.caller)
    books.advance(days=3)
    await process_overdue(books.database)
    await books.send(write_off, use.caller.tenant.id, reference="a")
    assert (await books.tenant(use.caller)).suspension_cause == "overdue"


async def test_all_that_is_owed_includes_the_tax_to_come(books):
    caller, price = await prepaid(books, "10", tax_percent=Amount(25)), await books.price()
    await books.post(books.record(caller, price, uncached=12 * MILLION))
    assert str((await books.send(write_off, caller.tenant.id, reference="a")).amount) == "5"
    assert await left(books, caller) == "0"
    await books.close(FEBRUARY)
    assert await books.balance(caller) == "0"
