import asyncio
from datetime import UTC, datetime
from ipaddress import ip_network

import pytest

from saltgate.billing.accounts.audit import AuditEvent, audit_events
from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.alert_rules import service
from saltgate.billing.alert_rules.schemas import WebhookSetup
from saltgate.billing.alert_rules.sender import RuleSender
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError, TooManyAttemptsError
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.outbox.alerts import raise_alert, raise_server_alert
from saltgate.billing.outbox.rules import Delivery, deliveries
from saltgate.billing.outbox.tenant_dispatcher import TenantDispatcher
from saltgate.billing.users import service as users
from saltgate.billing.users.schemas import NewUser
from saltgate.billing.workers import spending_alerts
from saltgate.billing.workers.spending_alerts import SpendingMonitor
from tests.support.receiver import running_receiver

UNUSED_URL = "https://hooks.example/path?token=hidden"  # no test delivers to it


@pytest.fixture
def setup(tmp_path):
    return WebhookSetup(Cipher(tmp_path), [ip_network("127.0.0.1")])


@pytest.fixture
def new_rule(books, setup):
    return lambda caller, **body: books.send(service.create_rule, setup, caller.tenant.id, **body)


async def deliver(books, setup):
    """Has two workers deliver all that is due."""
    send = RuleSender(books.database, setup).send
    workers = [TenantDispatcher(books.database, "tenant_alert", send) for _ in range(2)]
    while True:
        tasks = []
        for worker in workers:
            await worker.start_due()
            tasks += worker.running.values()
        if not tasks:
            return
        await asyncio.gather(*tasks)


async def look(books, *callers):
    await asyncio.gather(*(SpendingMonitor(books.database).check(callers) for _ in range(2)))


async def outcome(books, rule):
    last = (await books.do(service.get_listed_rule, rule.tenant_id, rule.id)).last_delivery
    return last.status, last.error


async def test_each_threshold_is_raised_once_and_only_for_its_tenant(books, new_rule):
    limits, price = TenantLimits(monthly_budget=Amount(10)), await books.price()
    caller, other = [await books.caller(billing="prepaid", limits=limits) for _ in range(2)]
    for one in (caller, other):
        await books.send(credit_tenant, one.tenant.id, amount="10", reference="first")
        await new_rule(
            one, url=UNUSED_URL, low_balance="3", monthly_spending=["2", "4"], budget_percents=[60]
        )
    for days, millions in ((0, 1), (0, 1), (0, 2), (0, 2), (0, 1), (0, 1), (31, 2)):
        books.advance(days=days, seconds=1)
        await books.post(books.record(caller, price, uncached=millions * 10**6))
        await look(books, caller, other)
    raised = await books.all(deliveries, Delivery)
    assert {one.tenant_id for one in raised} == {caller.tenant.id}
    assert [(one.type, one.data.get("spent") or one.data["left"]) for one in raised] == [
        ("spending.threshold", "2"),
        ("spending.threshold", "4"),
        ("budget.threshold", "6"),
        ("balance.low", "3"),
        ("spending.threshold", "2"),
    ]


async def test_a_rule_hears_of_its_tenants_events_and_of_nothing_of_the_operators(books, use, new_rule):
    rule = await new_rule(use.caller, url=UNUSED_URL, on_invoices=True, on_payment_problems=True)
    await new_rule(use.caller, url=UNUSED_URL, monthly_spending=["1000"])
    await new_rule(await books.caller(), url=UNUSED_URL, on_invoices=True, on_payment_problems=True)
    await books.post(use(output=10**6))
    await books.invoice(use.caller)
    for kind in ("invoice.waiting", "payment.failed", "payment.failed", "top_up.stopped"):
        await books.do(raise_alert, kind, "once", use.caller.tenant, member="rented-gpu")
    await books.do(raise_server_alert, "member.down", member="rented-gpu")
    raised = await books.all(deliveries, Delivery)
    kinds = "invoice.finalized", "payment.failed", "top_up.stopped"
    assert [(one.rule_id, one.type) for one in raised] == [(rule.id, kind) for kind in kinds]
    assert "rented-gpu" not in str(raised)
    assert "hidden" not in str(await books.all(audit_events, AuditEvent))


async def test_a_webhook_is_signed_with_its_own_secret_and_retried(books, use, setup, new_rule):
    books.now, tenant_id = datetime.now(UTC), use.caller.tenant.id  # the receiver checks a signature's age
    with running_receiver() as receiver:
        rule = await new_rule(use.caller, url=receiver.url, on_payment_problems=True)
        receiver.secret, receiver.statuses = rule.secret, [307, 204, 500]
        await books.do(raise_alert, "payment.failed", "once", use.caller.tenant)
        await deliver(books, setup)
        assert await outcome(books, rule) == ("retrying", "The URL answered 307.")
        receiver.secret = (await books.do(service.rotate_secret, setup, tenant_id, rule.id)).secret
        books.advance(seconds=5)
        await deliver(books, setup)
        assert await outcome(books, rule) == ("delivered", None)
        for allowed, error in (
            (setup.allowed_networks, "The URL answered 500."),
            ((), "The URL's host has no public address."),
        ):
            books.advance(seconds=5)
            await books.do(service.send_test, tenant_id, rule.id)
            await deliver(books, WebhookSetup(setup.cipher, allowed))
            assert await outcome(books, rule) == ("failed", error)
    assert receiver.secret != rule.secret
    assert [one["type"] for one in receiver.alerts] == ["payment.failed", "payment.failed", "test"]
    assert receiver.alerts[0] == receiver.alerts[1]


async def test_an_endpoint_that_hangs_delays_no_other_tenant(books, new_rule):
    slow, quick, started, delivered = await books.caller(), await books.caller(), [], asyncio.Event()

    async def send(message):
        started.append(message.tenant_id)
        await asyncio.Future() if message.tenant_id == slow.tenant.id else delivered.set()

    dispatcher = TenantDispatcher(books.database, "tenant_alert", send)
    for caller in (slow, slow, quick):
        rule = await new_rule(caller, url=UNUSED_URL, on_invoices=True)
        await books.do(service.send_test, caller.tenant.id, rule.id)
        await dispatcher.start_due()
    await asyncio.wait_for(delivered.wait(), 30)
    await asyncio.gather(*(task for one, task in list(dispatcher.running.items()) if one == quick.tenant.id))
    await dispatcher.close()
    assert sorted(started) == [slow.tenant.id, quick.tenant.id]


async def test_mail_goes_only_to_the_tenants_own_users_and_once(books, use, setup, new_rule, post):
    tenant_id, joined = use.caller.tenant.id, {}
    for name, where in (("ana", tenant_id), ("bo", tenant_id), ("other", (await books.caller()).tenant.id)):
        link = await books.do(users.invite_user, NewUser(f"{name}@example.com", "billing", where))
        joined[name] = await books.do(users.use_link, link.token, "", "hash")
    await books.do(users.invite_user, NewUser("invited@example.com", "billing", tenant_id))
    for name in ("other", "invited", "stranger"):
        with pytest.raises(InvalidInputError, match="only users who have joined"):
            await new_rule(use.caller, emails=[f"{name}@example.com"], on_invoices=True)
    emails = ["Ana@example.com", "bo@example.com"]
    rule = await new_rule(use.caller, emails=emails, on_invoices=True, monthly_spending=["5"])
    await books.do(users.remove_user, joined["bo"].id)
    await post.deliver()
    await books.post(use(output=10**6))
    await look(books, use.caller)
    await books.invoice(use.caller)  # which is mailed to billing users anyway
    await books.do(service.send_test, tenant_id, rule.id)
    await deliver(books, setup)
    sent = [*await post.deliver(), *await post.deliver()]
    assert [one.recipients for one in sent] == [["ana@example.com"]] * 3
    assert "Acme has spent 5.00 USD this month" in [one["subject"] for one in sent]


async def test_rules_and_their_alerts_are_checked_and_bounded(books, use, setup, new_rule, monkeypatch):
    for body, problem in (
        ({}, "either a 'url' or 'emails'"),
        ({"url": "ftp://hooks.example"}, "must be a URL"),
        ({"url": ""}, "must be a URL"),
        ({"url": "http://0x0a000001/"}, "public address"),
        ({"url": UNUSED_URL, "on_invoices": False}, "never alert"),
    ):
        with pytest.raises(InvalidInputError, match=problem):
            await new_rule(use.caller, **{"on_invoices": True} | body)
    with pytest.raises(ConflictError, match="sends no mail"):
        await new_rule(use.caller, emails=["ana@example.com"], on_invoices=True)
    monkeypatch.setattr(service, "MOST_RULES", 1)
    monkeypatch.setattr(service, "MOST_CHANGES_AN_HOUR", 2)
    monkeypatch.setattr(spending_alerts, "MOST_OF_A_RULE_A_DAY", 2)
    rule = await new_rule(use.caller, url=UNUSED_URL, on_invoices=True)
    with pytest.raises(ConflictError, match="Delete one first"):
        await new_rule(use.caller, url=UNUSED_URL, on_invoices=True)
    await books.send(service.update_rule, setup, rule.tenant_id, rule.id, monthly_spending=["1", "2", "3"])
    with pytest.raises(TooManyAttemptsError):
        await books.do(service.send_test, rule.tenant_id, rule.id)
    await books.post(use(output=10**6))
    monitor = SpendingMonitor(books.database)
    for hours, count in ((0, 2), (1, 2), (24, 3)):
        books.advance(hours=hours)
        await monitor.check([use.caller])
        assert len(await books.all(deliveries, Delivery)) == count
    await books.do(service.delete_rule, rule.tenant_id, rule.id)
    assert await books.all(deliveries, Delivery) == []
