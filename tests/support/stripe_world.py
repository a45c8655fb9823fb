"""Billing's work with the Stripe stand-in, run step by step."""

from contextlib import asynccontextmanager

import stripe as sdk

from saltgate.billing.core.amounts import Amount
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.payments.schemas import NewTopUp, StripeConfig
from saltgate.billing.payments.service import Payments
from tests.support.stripe_server import KEY, WEBHOOK_SECRET, running_stripe, signed


class World:
    def __init__(self, books, server):
        self.books, self.server, self.account = books, server, server.account
        self.payments = Payments(books.database, StripeConfig(KEY, WEBHOOK_SECRET, server.url))

    async def invoice(self, currency="USD", caller=None, uncached=12_345_678, **fields):
        caller = caller or await self.books.caller(currency, **fields)
        price = await self.books.price(currency=caller.tenant.currency)
        await self.books.post(self.books.record(caller, price, uncached=uncached, output=10**6))
        return caller, await self.books.invoice(caller)

    async def top_up(self, caller, amount):
        new = NewTopUp(Amount(amount), "https://shop.invalid/thanks")
        top_up = await self.payments.start_top_up(caller.tenant.id, new, "test")
        return self.account.objects["checkout.session"][top_up.id]

    async def work(self):
        await self.payments.start_due_charges()
        for dispatcher in self.payments.dispatchers:
            await dispatcher.deliver_due()

    async def hear(self, *events):
        for event in events:
            await self.payments.receive_webhook(*signed(event))
            await self.work()

    async def hear_all(self):
        """Latest first, and each three times."""
        events, self.account.events = self.account.events, []
        await self.hear(*events[::-1] * 3)

    def mirror_of(self, invoice):
        [found] = self.account.all("invoice", number=invoice.number)
        return found

    async def alerts(self, kind):
        return [one.data for one in await self.books.all(alerts, Alert) if one.type == kind]


@asynccontextmanager
async def stripe_world(books, monkeypatch):
    monkeypatch.setattr(sdk.HTTPClient, "INITIAL_DELAY", 0.001)
    with running_stripe(books.database.clock) as server:
        yield (world := World(books, server))
        await world.payments.close()
    await books.assert_reconciled()
