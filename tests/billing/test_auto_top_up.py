"""Automatic top-up, with the real SDK against the stand-in. MONEY_SEEDS tries more storms."""

import asyncio
import os
import random
from contextlib import suppress

import pytest

from saltgate.billing.accounts.suspension import set_suspended
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.ledger.payments import payments_of
from saltgate.billing.operations.erasure import erase_tenant
from saltgate.billing.operations.tenants import update_tenant
from saltgate.billing.outbox.messages import OutboxMessage, outbox
from saltgate.billing.payments.automatic import service
from saltgate.billing.payments.automatic.schemas import Card, NewCard
from tests.support.mail import Post, text_of
from tests.support.stripe_server import FAULTS
from tests.support.stripe_world import stripe_world


class Payer:
    """A prepaid tenant whose card pays 20 when less than 10 is left, up to 60 a month."""

    def __init__(self, world, caller, price):
        self.world, self.books, self.account = world, world.books, world.account
        self.caller, self.id, self.price = caller, caller.tenant.id, price

    async def card_page(self, amount=None):
        new = NewCard("https://shop.invalid", amount=amount and Amount(amount))
        page = await self.world.payments.start_saving_card(self.id, new, "test")
        return self.account.objects["checkout.session"][page.id]

    async def save_card(self, last4="4242", amount=None):
        self.account.check_out(await self.card_page(amount), last4=last4)
        await self.hear()

    async def hear(self):
        events, self.account.events = self.account.events, []
        await self.world.hear(*events)

    async def turn_on(self, **terms):
        usual = {"threshold": "10", "amount": "20", "monthly_cap": "60"}
        await self.books.send(service.turn_on, self.id, **usual | terms)

    async def spend(self, amount):
        await self.books.post(self.books.record(self.caller, self.price, uncached=amount * 10**6))

    async def run(self, spend=0):
        """Returns the status, the cause and the balance once nothing more happens."""
        if spend:
            await self.spend(spend)
        for _ in range(2):
            await self.world.work()
        now = await self.state()
        return now.status, now.cause, await self.books.balance(self.caller)

    async def state(self):
        return await self.books.do(service.get_auto_top_up, self.id)

    async def told(self):
        return [one["cause"] for one in await self.world.alerts("top_up.stopped")]

    def charged(self):
        return [one for one in self.account.all("payment_intent", status="succeeded") if one["metadata"]]

    def attached(self):
        return [one["card"]["last4"] for one in self.account.all("payment_method") if one["customer"]]


@pytest.fixture
async def payer(books, monkeypatch):
    async with stripe_world(books, monkeypatch) as world:
        payer = Payer(world, await books.caller(billing="prepaid"), await books.price())
        await payer.save_card(amount="10")
        await payer.turn_on()
        yield payer


async def test_it_charges_below_the_threshold_and_up_to_the_cap_of_each_month(payer, books):
    assert (await payer.state()).card == Card("visa", "4242", 12, 2034)
    assert await payer.run() == ("on", None, "10")
    await payer.spend(1)
    await asyncio.gather(*(payer.world.work() for _ in range(4)))
    await payer.world.hear_all()
    assert (await payer.run(), len(payer.charged())) == (("on", None, "29"), 1)
    for _ in range(2):
        assert await payer.run(spend=20) == ("on", None, "29")
    assert await payer.run(spend=20) == ("paused", "cap_reached", "9")
    await payer.turn_on(monthly_cap="80")
    assert await payer.run() == ("on", None, "29")
    assert await payer.run(spend=20) == ("paused", "cap_reached", "9")
    assert ((await payer.state()).charged_this_month, await payer.told()) == (Amount(80), ["cap_reached"] * 2)
    books.advance(days=17)
    assert await payer.run() == ("on", None, "29")


async def test_a_charge_gets_one_receipt_by_mail(payer, books, mailbox):
    await books.send(update_tenant, payer.id, email="ap@acme.example")
    post = await Post(books, mailbox).turn_on()
    await payer.run(spend=1)
    await payer.world.hear_all()
    [receipt], [charge] = await post.deliver(), payer.charged()
    assert (receipt["to"], receipt["subject"]) == ("ap@acme.example", "Receipt for 20.00 USD")
    assert charge["id"] in text_of(receipt)


async def test_a_top_up_that_is_too_small_is_not_repeated_without_usage(payer, books):
    await payer.turn_on(threshold="100", monthly_cap="1000")
    assert await payer.run() == ("on", None, "30")
    assert await payer.run(spend=15) == ("on", None, "15")
    assert await payer.run(spend=1) == ("on", None, "34")
    await books.send(credit_tenant, payer.id, amount="66", reference="wire")
    await payer.run()
    assert await payer.run(spend=1) == ("on", None, "119")
    assert await payer.run(spend=200) == ("stopped", "not_enough", "-61")


async def test_a_refund_or_dispute_takes_the_money_back_and_stops_it(payer):
    await payer.run(spend=5)
    payer.account.refund(payer.charged()[0], 2000)
    await payer.hear()
    assert await payer.run() == ("stopped", "payment_reversed", "5")
    await payer.turn_on()
    await payer.run()
    payer.account.move_disputed_funds(payer.account.dispute(payer.charged()[1]), -1)
    await payer.hear()
    assert (await payer.run(), len(payer.charged())) == (("stopped", "payment_reversed", "5"), 2)


async def test_a_card_that_fails_stops_it_until_the_tenant_mends_it(payer):
    await payer.spend(5)
    await payer.books.do(service.turn_off, payer.id)
    for last4, cause in (("0341", "declined"), ("3184", "authentication_required")):
        await payer.save_card(last4)
        await payer.turn_on()
        assert await payer.run() == ("stopped", cause, "5")
    await payer.save_card("1111")
    assert (await payer.run(), payer.attached()) == (("stopped", cause, "5"), ["1111"])
    await payer.turn_on(amount="0.2")
    assert await payer.run() == ("stopped", "refused", "5")
    assert "must be from $0.50" in (await payer.state()).explanation
    await payer.turn_on()
    assert await payer.run() == ("on", None, "25")
    payer.account.detach(payer.account.all("payment_method")[-1])  # with no webhook
    assert await payer.run(spend=20) == ("stopped", "card_removed", "5")
    assert await payer.told() == ["declined", "authentication_required", "refused", "card_removed"]
    assert not (await payer.state()).is_charging


async def test_only_the_latest_card_is_kept_and_only_with_consent(payer, books):
    payer.account.check_out(await payer.world.top_up(payer.caller, "5"), last4="0000")
    pages = [await payer.card_page() for _ in range(3)]
    assert "will be saved" in pages[0]["custom_text"]["submit"]["message"]
    for page, last4 in zip(pages, ("1111", "2222"), strict=False):
        payer.account.check_out(page, last4=last4)
    await payer.world.hear_all()
    assert ((await payer.state()).card.last4, payer.attached()) == ("2222", ["2222"])
    await erase_tenant(books.database, payer.id, "test")
    payer.account.check_out(pages[2], last4="3333")
    await payer.hear()
    assert (await payer.run(spend=10), payer.attached()) == (("off", None, "5"), [])
    for error, terms in (
        (ConflictError, {}),
        *((InvalidInputError, one) for one in ({"amount": "61"}, {"amount": "1.001"}, {"threshold": "0"})),
    ):
        with pytest.raises(error, match=next(iter(terms), "saved card")):
            await payer.turn_on(**terms)


async def test_a_suspended_stopped_or_postpaid_tenant_is_not_charged(payer, books):
    await payer.spend(5)
    await payer.world.payments.start_due_charges()  # and it is called off before it reaches the bank
    await books.do(set_suspended, payer.id, suspended=True)
    assert await payer.run() == ("paused", "suspended", "5")
    await books.do(set_suspended, payer.id, suspended=False)
    assert await payer.run() == ("on", None, "25")
    await books.send(service.stop_by_operator, payer.id, reason="Asked by phone")
    assert await payer.run(spend=20) == ("stopped", "operator", "5")
    await payer.turn_on()
    await books.send(update_tenant, payer.id, billing="postpaid")
    assert await payer.run() == ("stopped", "postpaid", "5")


@pytest.mark.parametrize("lost", ["/payment_intents", "/confirm"])
async def test_a_lost_reply_charges_once_after_its_key_has_expired(payer, books, lost):
    payer.account.banks_are_slow = True
    payer.world.server.fault = lambda method, at: (
        "dropped after" if method == "POST" and at.endswith(lost) else None
    )
    assert await payer.run(spend=5) == ("on", None, "5")
    payer.world.server.fault = lambda *_: None
    for _ in range(2):
        books.advance(hours=25)
        await payer.world.work()
    [_, intent] = payer.account.all("payment_intent")
    payer.account.end_charge(intent)
    books.advance(seconds=30)
    assert await payer.run() == ("on", None, "25")


@pytest.mark.parametrize("is_announced", [True, False])
async def test_a_restored_database_enters_the_charge_that_it_lacks_and_makes_no_other(
    payer, books, is_announced
):
    [card] = payer.account.all("payment_method")
    tags = {"saltgate_tenant": payer.id, "saltgate_charge": "chg_lost"}
    terms = {"amount": 2000, "currency": "usd", "customer": card["customer"], "payment_method": card["id"]}
    payer.account.add("payment_intent", "pi", status="succeeded", metadata=tags, **terms)
    if is_announced:
        await books.do(service.stop_all_after_restore)
    standing = ("stopped", "restored") if is_announced else ("on", None)
    assert await payer.run(spend=5) == (*standing, "25")
    assert (len(payer.charged()), (await payer.state()).charged_this_month) == (1, Amount(20))


class Crash(BaseException):
    """Ends a worker's step so that nothing cleans up after it."""


@pytest.mark.parametrize("seed", range(int(os.environ.get("MONEY_SEEDS", "1"))))
async def test_nothing_is_charged_twice_or_past_the_cap_in_a_storm(payer, books, monkeypatch, seed):
    chance, weather = (random.Random(f"{seed} {books.url[:6]} {use}") for use in range(2))
    world, write = payer.world, books.database.write

    def write_or_crash(*actor):
        if chance.random() < 0.12:
            raise Crash
        return write(*actor)

    async def worker():
        with suppress(Crash):
            await world.hear(*chance.choices(payer.account.events, k=1) if payer.account.events else [])
            await world.work()

    await payer.turn_on(monthly_cap="100")
    world.server.fault = lambda *_: weather.choice(FAULTS) if weather.random() < 0.2 else None
    spent = 0
    for _ in range(14):
        if int(await books.balance(payer.caller)) >= 10:
            await payer.spend(step := 20 if spent else 1)
            spent += step
        with monkeypatch.context() as crashing:
            crashing.setattr(books.database, "write", write_or_crash)
            await asyncio.gather(worker(), worker())
        assert len(payer.charged()) <= min(spent // 20 + 1, 5)
        books.advance(hours=chance.choice([0.01, 1, 25]))

    world.server.fault = lambda *_: None
    for _ in range(2):  # the first try may meet a 500 that Stripe remembers
        books.advance(hours=1)
        await world.work()
    assert [one.last_error for one in await books.all(outbox, OutboxMessage) if one.failures] == []
    entered = [one.reference for one in await books.do(payments_of, payer.id) if one.reference[:2] == "pi"]
    assert sorted(entered) == sorted(one["id"] for one in payer.charged())
    assert len(entered) == min(spent // 20 + 1, 5)
