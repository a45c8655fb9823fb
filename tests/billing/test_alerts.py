import asyncio
from datetime import UTC, datetime

from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.settling import credit_tenant, pay_invoice
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.outbox.webhooks import AlertSender
from saltgate.billing.workers.spending_alerts import SpendingMonitor
from tests.support.receiver import SECRET, running_receiver


async def raised(books, field):
    return [(one.type, one.data.get(field)) for one in await books.all(alerts, Alert)]


async def look(books, caller):
    await asyncio.gather(*(SpendingMonitor(books.database).check([caller]) for _ in range(2)))


async def test_each_threshold_of_a_budget_is_raised_once_a_month(books):
    caller, price = await books.caller(limits=TenantLimits(monthly_budget=Amount(10))), await books.price()
    for days, millions in ((0, 4), (0, 1), (0, 1), (0, 4), (31, 5)):
        books.advance(days=days)
        await books.post(books.record(caller, price, uncached=millions * 10**6))
        await look(books, caller)
    assert await raised(books, "percent") == [("budget.threshold", percent) for percent in (50, 80, 95, 50)]


async def test_a_low_balance_is_raised_once_for_each_top_up(books):
    caller, price = await books.caller(billing="prepaid", low_balance=Amount(3)), await books.price()
    for reference in ("first", "second"):
        await books.send(credit_tenant, caller.tenant.id, amount="6", reference=reference)
        for _ in range(3):
            await books.post(books.record(caller, price, uncached=2 * 10**6))
            await look(books, caller)
    assert await raised(books, "left") == [("balance.low", "2")] * 2


async def test_an_overdue_invoice_suspends_until_it_is_paid(books, use):
    await books.send(update_settings, days_to_pay=10, suspend_after_days_overdue=5)
    await books.post(use(output=10**6))
    invoice, causes = await books.invoice(use.caller), []
    for days in (9, 1, 4, 1):
        books.advance(days=days)
        await asyncio.gather(process_overdue(books.database), process_overdue(books.database))
        causes.append((await books.tenant(use.caller)).suspension_cause)
    assert causes == [None, None, None, "overdue"]
    kinds = "invoice.finalized", "invoice.overdue", "tenant.suspended"
    assert await raised(books, "number") == [(kind, invoice.number) for kind in kinds]
    await books.send(pay_invoice, invoice.id)
    assert (await books.tenant(use.caller)).suspended_at is None


async def test_paying_does_not_lift_the_operators_own_suspension(books, use):
    await books.post(use(output=10**6))
    await books.do(set_suspended, use.caller.tenant.id, suspended=True)
    await books.send(pay_invoice, (await books.invoice(use.caller)).id)
    assert (await books.tenant(use.caller)).suspension_cause == "operator"


async def test_an_alert_is_signed_and_sent_until_it_is_taken(books, use):
    books.now = datetime.now(UTC)  # the receiver checks a signature's age
    await books.post(use(output=10**6))
    await books.invoice(use.caller)
    with running_receiver() as receiver:
        receiver.statuses = [500, 302]
        sender = AlertSender(books.database, AlertConfig(receiver.url, SECRET))
        for seconds, tries in ((0, 1), (1, 1), (1, 2), (4, 3), (60, 3)):
            books.advance(seconds=seconds)
            await asyncio.gather(
                *(Dispatcher(books.database, {"alert": sender.send}).deliver_due() for _ in range(2))
            )
            assert len(receiver.alerts) == tries
        await sender.close()
    [alert] = await books.all(alerts, Alert)
    assert {(one["id"], one["data"]["total"]) for one in receiver.alerts} == {(alert.id, "5")}
    assert alert.delivered_at
