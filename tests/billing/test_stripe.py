"""The real SDK against a stand-in. MONEY_SEEDS tries more storms."""

import copy
import os
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
import stripe as sdk

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError, PaymentsError
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.billing.invoices.issuing import void_invoice
from saltgate.billing.invoices.repository import get_invoice
from saltgate.billing.invoices.reversing import reverse_payment
from saltgate.billing.invoices.settling import pay_invoice
from saltgate.billing.ledger.payments import payments_of
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.outbox.messages import OutboxMessage, outbox
from saltgate.billing.payments.items import items_of
from tests.support.stripe_params import WrongParameterError, read_params
from tests.support.stripe_server import FAULTS, signed
from tests.support.stripe_world import stripe_world
from tests.support.sweeps import databases_in_turn, sized


@pytest.fixture
async def world(books, monkeypatch):
    async with stripe_world(books, monkeypatch) as world:
        yield world


@pytest.mark.parametrize("form", ["customer=c&amout=1", "amount=1.5", "discountable=yes", "period[start]=1"])
def test_the_stand_in_refuses_what_the_sdks_types_do_not_allow(form):
    with pytest.raises(WrongParameterError):
        read_params(form, sdk.params.InvoiceItemCreateParams)


@databases_in_turn
@pytest.mark.parametrize(
    ("currency", "items"),
    [
        ("USD", [1235, 500, 399]),
        ("JPY", [12, 5, 4]),
        ("ISK", [1200, 500, 400]),
        ("KWD", [12_346, 5000, 3990, 4]),
    ],
    ids=range(4),
)
async def test_an_invoice_is_mirrored_to_the_cent_and_paid_once(world, books, currency, items):
    caller, invoice = await world.invoice(currency, tax_percent=Amount(23), email="ap@acme.invalid")
    await world.work()
    mirror = world.mirror_of(invoice)
    assert [one["amount"] for one in world.account.all("invoiceitem")] == items
    assert (mirror["status"], mirror["days_until_due"], mirror["currency"]) == ("open", 30, currency.lower())
    assert (await books.do(get_invoice, invoice.id)).payment_url == mirror["hosted_invoice_url"]
    world.account.decline(mirror)
    world.account.pay(mirror)
    await world.hear_all()
    paid, excess = await books.do(get_invoice, invoice.id), "0.004" if currency == "KWD" else "0"
    assert (paid.status, paid.failed_payments, await books.balance(caller)) == ("paid", 1, excess)
    assert [one["number"] for one in await world.alerts("payment.failed")] == [invoice.number]


async def test_more_lines_than_stripe_takes_are_summed(world):
    _, invoice = await world.invoice()
    total = Amount.sum([invoice.total] * 200)
    long = msgspec.structs.replace(
        invoice, lines=invoice.lines * 200, total=total, amount_remaining=Amount(1)
    )
    assert (len(items_of(long)), sum(item.units for item in items_of(long))) == (249, 100)


@databases_in_turn
@pytest.mark.parametrize("path", ["/customers", "/invoices", "/invoiceitems", "/finalize", "/credit_notes"])
async def test_a_lost_reply_makes_no_twin_after_its_key_has_expired(world, books, path):
    _, invoice = await world.invoice()
    world.server.fault = lambda method, at: (
        "dropped after" if method == "POST" and at.endswith(path) else None
    )
    await world.work()
    await books.send(pay_invoice, invoice.id, amount="7")
    books.advance(hours=25)
    await world.work()
    books.advance(hours=25)
    world.server.fault = lambda *_: None
    await world.work()
    assert (len(world.account.all("customer")), world.mirror_of(invoice)["amount_remaining"]) == (1, 1035)


async def test_a_500_that_stripe_remembers_is_shown_and_got_past(world, books):
    _, invoice = await world.invoice()
    world.server.fault = lambda method, _: "500 before" if method == "POST" else None
    await world.work()
    [message] = [one for one in await books.all(outbox, OutboxMessage) if one.failures]
    assert "Stripe answered 500" in message.last_error
    world.server.fault = lambda *_: None
    books.advance(seconds=5)
    await world.work()
    assert world.mirror_of(invoice)["status"] == "open"


async def test_what_is_settled_or_voided_here_is_not_collected_there(world, books):
    (caller, settled), (_, voided), (_, early) = [await world.invoice() for _ in range(3)]
    await books.do(void_invoice, early.id)
    await world.work()
    await books.do(void_invoice, voided.id)
    for remaining in (1235, 735):
        await books.send(pay_invoice, settled.id, amount="5")
        await world.work()
        assert world.mirror_of(settled)["amount_remaining"] == remaining
    await books.send(create_credit_note, settled.id, reason="Outage", amount="7.35")
    await world.work()
    await world.hear_all()
    assert [one["status"] for one in world.account.all("invoice")] == ["paid", "void"]
    assert await books.balance(caller) == "0"


@databases_in_turn
@pytest.mark.parametrize(
    ("wrong", "status", "lost"), [("1735", "paid", None), ("7", "void", "/invoices"), ("7", "void", "/void")]
)
async def test_a_reversal_gives_stripe_a_new_copy_that_it_does_not_collect_by_itself(
    world, books, wrong, status, lost
):
    caller, invoice = await world.invoice()
    await world.work()
    await books.send(pay_invoice, invoice.id, amount=wrong)
    await world.work()
    [payment] = await books.do(payments_of, caller.tenant.id)
    await books.send(reverse_payment, payment.id, reason="Mistyped")
    world.server.fault = lambda method, at: (
        "dropped after" if lost and method == "POST" and at.endswith(lost) else None
    )
    await world.work()
    world.server.fault = lambda *_: None
    books.advance(hours=25)
    await world.work()
    old, new = world.account.all("invoice")
    assert (old["status"], new["number"], new["amount_remaining"]) == (status, "INV-000001-2", 1735)
    assert (old["auto_advance"], new["auto_advance"]) == (True, False)
    assert (await books.do(get_invoice, invoice.id)).payment_url == new["hosted_invoice_url"]
    world.account.pay(new)
    await world.hear_all()
    assert (len(world.account.all("invoice")), await books.balance(caller)) == (2, "0")
    [through_stripe] = await books.do(payments_of, caller.tenant.id, method="stripe")
    with pytest.raises(ConflictError, match="Refund a payment there"):
        await books.send(reverse_payment, through_stripe.id, reason="Mistyped")


async def test_a_top_up_pays_what_a_statement_lacked_and_stripe_stops_asking(world, books):
    caller, statement = await world.invoice(billing="prepaid")
    await world.work()
    assert world.mirror_of(statement)["amount_remaining"] == 1735
    world.account.check_out(await world.top_up(caller, "20"))
    await world.hear_all()
    assert (world.mirror_of(statement)["amount_remaining"], await books.balance(caller)) == (0, "2.65")


async def test_payments_are_found_even_if_no_webhook_comes(world, books):
    caller, invoice = await world.invoice()
    prepaid = await books.caller(billing="prepaid")
    session, _ = await world.top_up(prepaid, "25"), await world.top_up(prepaid, "99")
    await world.work()
    world.account.pay(world.mirror_of(invoice))
    world.account.check_out(session)
    books.advance(hours=6)
    await world.work()
    assert (await books.balance(caller), await books.balance(prepaid)) == ("0", "25")
    await world.work()
    assert {one.topic for one in await books.all(outbox, OutboxMessage)} == {"alert"}


async def test_a_bank_debit_counts_only_once_it_has_cleared(world, books):
    caller = await books.caller("JPY", billing="prepaid")
    sessions = [await world.top_up(caller, amount) for amount in ("5000", "700")]
    for session in sessions:
        world.account.check_out(session, delayed=True)
    await world.hear_all()
    assert await books.balance(caller) == "0"
    for session, paid in zip(sessions, (True, False), strict=True):
        world.account.end_debit(session, paid=paid)
    await world.hear_all()
    assert (await books.balance(caller), len(await world.alerts("payment.failed"))) == ("5000", 1)


async def test_refunds_and_disputes_take_money_back_and_return_it(world, books):
    caller, account = await books.caller(billing="prepaid"), world.account
    first, second = [account.check_out(await world.top_up(caller, "50")) for _ in range(2)]
    refund, dispute = account.refund(first, 2000), account.dispute(second)
    account.refund(account.add("payment_intent", "pi", currency="usd"), 999)  # of something else
    await world.hear_all()
    assert await books.balance(caller) == "80"
    for sign, balance in ((-1, "30"), (1, "80"), (-1, "30")):
        account.move_disputed_funds(dispute, sign)
        await world.hear_all()
        assert await books.balance(caller) == balance
    refund["status"] = "failed"
    account.emit("refund.failed", refund)
    await world.hear_all()
    changes = [one["balance_change"] for one in await world.alerts("payment.reversed")]
    assert (await books.balance(caller), changes) == ("50", ["-20", "-50", "50", "-50", "20"])


async def test_a_disputed_invoice_is_owed_again_on_the_next(world):
    caller, invoice = await world.invoice()
    await world.work()
    world.account.move_disputed_funds(world.account.dispute(world.account.pay(world.mirror_of(invoice))), -1)
    await world.hear_all()
    [following] = await world.books.close("2027-02-02T00:00:00Z")
    await world.work()
    assert (following.lines, world.mirror_of(following)["total"]) == ([], 1735)
    await world.books.send(create_credit_note, invoice.id, reason="Conceded")
    await world.work()
    assert (world.mirror_of(following)["amount_remaining"], await world.books.balance(caller)) == (0, "0")


async def test_a_remainder_that_stripe_cannot_charge_is_rounded_up_and_the_excess_kept(world, books):
    caller, invoice = await world.invoice("KWD")
    await books.send(pay_invoice, invoice.id, amount="17.34")
    await world.work()
    assert ((await books.do(get_invoice, invoice.id)).status, await books.balance(caller)) == (
        "finalized",
        "-0.006",
    )
    world.account.pay(world.mirror_of(invoice))
    await world.hear_all()
    assert ((await books.do(get_invoice, invoice.id)).status, await books.balance(caller)) == (
        "paid",
        "0.004",
    )
    assert "write_off" not in {entry.kind for entry in await books.all(ledger_entries, LedgerEntry)}


@databases_in_turn
@pytest.mark.parametrize(
    ("rates", "back", "status", "balance"),
    [
        ((None, None), 3000, "lost", "0"),
        ((0.92, 0.85), 3000, "lost", "0"),
        ((None, None), 3000, "won", "0"),
        ((None, None), 10_000, "won", "70"),
        ((0.92137, 0.31337), 10_000, "won", "70"),
    ],
)
async def test_a_dispute_after_a_refund_costs_what_does_not_come_back(
    world, books, rates, back, status, balance
):
    caller, account = await books.caller(billing="prepaid"), world.account
    account.refund(payment := account.check_out(await world.top_up(caller, "100")), 3000)
    account.move_disputed_funds(dispute := account.dispute(payment), -1, rate=rates[0])
    await world.hear_all()
    assert await books.balance(caller) == "-30"
    dispute["status"] = status
    account.move_disputed_funds(dispute, 1, back, rates[1])
    await world.hear_all()
    assert await books.balance(caller) == balance


async def test_checkout_opens_on_an_account_with_managed_payments(world, books):
    world.account.manages_payments = True
    world.account.check_out(await world.top_up(caller := await books.caller(billing="prepaid"), "100"))
    await world.hear_all()
    assert await books.balance(caller) == "100"


async def test_tax_that_stripe_collected_is_neither_credited_nor_taken_back(world, books):
    session = await world.top_up(caller := await books.caller(billing="prepaid"), "100")
    session |= {"amount_total": 12_500, "total_details": {"amount_tax": 2500}}
    payment = world.account.check_out(session)
    for refund, balance in ((0, "100"), (2500, "80"), (10_000, "0")):
        if refund:
            world.account.refund(payment, refund)
        await world.hear_all()
        assert await books.balance(caller) == balance


async def test_refunds_and_disputes_are_found_even_if_no_webhook_comes(world, books):
    caller, account = await books.caller(billing="prepaid"), world.account
    first, second = [account.check_out(await world.top_up(caller, "50")) for _ in range(2)]
    await world.hear_all()
    account.refund(first, 2000)
    account.move_disputed_funds(account.dispute(second), -1)
    books.advance(days=30)
    for _ in range(2):
        await world.payments.look_for_missed_reversals()
        await world.work()
        assert await books.balance(caller) == "30"


async def test_a_customer_that_was_deleted_is_made_again_and_its_invoices_still_count(world, books):
    caller, first = await world.invoice()
    await world.work()
    world.account.objects["customer"].clear()
    _, second = await world.invoice(caller=caller)
    await world.work()
    for invoice in (first, second):
        world.account.pay(world.mirror_of(invoice))
    await world.hear_all()
    assert (len(world.account.all("invoice")), await books.balance(caller)) == (2, "0")


async def test_a_named_customer_pays_and_keeps_its_own_data(world, books):
    customer = world.account.add("customer", "cus", name="Theirs", email="ap@theirs.example")
    before = copy.deepcopy(customer)
    caller, invoice = await world.invoice(stripe_customer_id=customer["id"], legal_name="Ours")
    await world.work()
    mirror = world.mirror_of(invoice)
    assert (mirror["customer"], mirror["collection_method"]) == (customer["id"], "send_invoice")
    prepaid = await books.caller(billing="prepaid", stripe_customer_id=customer["id"], email="a@ours.example")
    assert (await world.top_up(prepaid, "5"))["customer"] == customer["id"]
    assert world.account.all("customer") == [before]

    # Its invoice is still followed once the tenant has another customer, which lacks an address.
    other = world.account.add("customer", "cus", name="Other")
    await books.send(update_tenant, caller.tenant.id, stripe_customer_id=other["id"], email="a@ours.example")
    _, second = await world.invoice(caller=caller)
    await world.work()
    assert (world.mirror_of(second)["customer"], other["email"]) == (other["id"], "a@ours.example")
    for one in (invoice, second):
        world.account.pay(world.mirror_of(one))
    await world.hear_all()
    assert (len(world.account.all("invoice")), await books.balance(caller)) == (2, "0")


@databases_in_turn
@pytest.mark.parametrize("was_deleted", [False, True])
async def test_a_named_customer_that_stripe_lacks_is_reported_and_never_replaced(world, books, was_deleted):
    customer_id = world.account.add("customer", "cus", deleted=True)["id"] if was_deleted else "cus_typo"
    cause = f"'stripe_customer_id' is {customer_id}, and Stripe has no such customer in test mode."
    caller, invoice = await world.invoice(stripe_customer_id=customer_id)
    await world.work()
    assert [one.last_error for one in await books.all(outbox, OutboxMessage) if one.failures] == [cause]
    with pytest.raises(InvalidInputError, match=cause):
        await world.top_up(await books.caller(billing="prepaid", stripe_customer_id=customer_id), "5")
    assert len(world.account.all("customer")) == was_deleted

    await books.send(update_tenant, caller.tenant.id, stripe_customer_id=None)
    books.advance(minutes=1)
    await world.work()
    assert world.mirror_of(invoice)["status"] == "open"


async def test_top_ups_that_cannot_be_are_refused_with_the_cause(world, books):
    caller = await books.caller("KWD")
    with pytest.raises(ConflictError, match="prepaid"):
        await world.top_up(caller, "5")
    await books.send(update_tenant, caller.tenant.id, billing="prepaid")
    for amount, cause in (("0", "more than 0"), ("5.001", "cannot charge"), ("0.01", "Stripe refused")):
        with pytest.raises(InvalidInputError, match=cause):
            await world.top_up(caller, amount)
    world.server.fault = lambda *_: "429"
    with pytest.raises(PaymentsError):
        await world.top_up(caller, "5")


async def test_an_event_needs_a_fresh_signature_and_its_amounts_are_not_believed(world, books):
    caller = await books.caller(billing="prepaid")
    session = await world.top_up(caller, "25")
    world.account.emit("checkout.session.completed", session | {"payment_status": "paid"})
    [event] = world.account.events
    body, signature = signed(event)
    wrong = [
        signed(event, "whsec_other"),
        signed(event, age=400),
        (body + b" ", signature),
        (b"\xff", signature),
    ]
    for request in (*wrong, (body, ""), (body, "t=1,v1=\xe9"), signed({"object": "v2.core.event"})):
        with pytest.raises(InvalidInputError):
            await world.payments.receive_webhook(*request)
    await world.hear(event)
    assert await books.balance(caller) == "0"


@databases_in_turn
@pytest.mark.parametrize("seed", range(int(os.environ.get("MONEY_SEEDS", "2"))))
async def test_nothing_is_charged_or_credited_twice_in_a_storm(world, books, seed):
    chance, weather = (random.Random(f"{seed} {books.url[:6]} {use}") for use in range(2))
    account, seen, invoices = world.account, Counter(), []
    postpaid, prepaid = await books.caller(), await books.caller(billing="prepaid")

    def fault(_method, _path):
        seen[found := weather.choice(FAULTS) if weather.random() < 0.25 else None] += 1
        return found

    world.server.fault = fault
    for _ in range(sized(8, thorough=12)):
        invoices.append((await world.invoice(caller=postpaid, uncached=chance.randrange(10**8)))[1])
        with suppress(PaymentsError):
            account.check_out(await world.top_up(prepaid, chance.randrange(5, 50)))
        with suppress(ConflictError):
            await books.send(pay_invoice, chance.choice(invoices).id, amount="1")
        await world.work()
        for mirror in account.all("invoice", status="open")[:1]:
            account.pay(mirror)
        if payments := account.all("payment_intent"):
            account.refund(chance.choice(payments), 7)
        await world.hear(*chance.choices(account.events, k=4) if account.events else [])
        books.advance(hours=chance.choice([0.01, 1, 30]))
    assert seen.keys() == {None, *FAULTS}

    world.server.fault = lambda *_: None
    for _ in range(2):  # the first try may meet a 500 that Stripe remembers
        books.advance(hours=6)
        await world.work()
    assert [one.last_error for one in await books.all(outbox, OutboxMessage) if one.failures] == []
    for mirror in account.all("invoice", status="open"):
        account.pay(mirror)
    await world.hear(*chance.sample(account.events, len(account.events)))
    entered = Counter()
    for entry in await books.all(ledger_entries, LedgerEntry):
        entered[entry.kind if entry.reference else None] += entry.change.fraction * 100
    assert entered["payment"] == sum(one["amount"] for one in account.all("payment_intent"))
    assert entered["refund"] == -7 * len(account.all("refund"))
    assert {(await books.do(get_invoice, one.id)).status for one in invoices} == {"paid"}
    assert max(Counter(one["number"] for one in account.all("invoice")).values()) == 1
    for invoice in invoices:
        mirrors = [one["id"] for one in account.all("invoice", number=invoice.number)]
        payments = [one for mirror in mirrors for one in account.all("invoice_payment", invoice=mirror)]
        charged = sum(account.objects["payment_intent"][one["payment_intent"]]["amount"] for one in payments)
        assert charged <= invoice.amount_due.fraction * 100
    assert len(account.all("customer")) == 2


async def test_stripes_invoice_has_the_purchase_order(world):
    _, invoice = await world.invoice(purchase_order="PO-7")
    await world.work()
    assert world.mirror_of(invoice)["custom_fields"] == [{"name": "Purchase order", "value": "PO-7"}]
