from collections.abc import Iterator
from contextlib import contextmanager

import stripe
import structlog

from saltgate.billing.core.errors import PaymentsError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.payments import inbox
from saltgate.billing.payments.api import StripeApi, describe, outbox_handler
from saltgate.billing.payments.automatic.cards import Cards
from saltgate.billing.payments.automatic.charges import start_due_charges
from saltgate.billing.payments.automatic.charging import Charging
from saltgate.billing.payments.automatic.schemas import AutoTopUp, CardPage, NewCard, Terms
from saltgate.billing.payments.automatic.service import turn_on
from saltgate.billing.payments.customers import Customers
from saltgate.billing.payments.invoices import StripeInvoices
from saltgate.billing.payments.reversals import Reversals
from saltgate.billing.payments.schemas import NewTopUp, StripeConfig, TopUp, checked_customer_id
from saltgate.billing.payments.top_ups import TopUps

_log = structlog.get_logger()


class Payments:
    """All work with Stripe. It has several `dispatchers`, so that invoices and refunds delay no top-up."""

    def __init__(self, database: Database, config: StripeConfig) -> None:
        self._database = database
        self._config = config
        self._api = StripeApi(config)
        self._customers = customers = Customers(database, self._api)
        cards = Cards(database, self._api)
        self._top_ups = TopUps(database, self._api, customers, cards)
        self._reversals = Reversals(database, self._api)
        invoices = outbox_handler(StripeInvoices(database, self._api, customers).sync)
        top_ups, reversals = outbox_handler(self._top_ups.sync), outbox_handler(self._reversals.sync)
        charging = outbox_handler(Charging(database, self._api, customers, cards).sync)
        self.dispatchers = [
            Dispatcher(database, {"stripe_invoice": invoices}),
            Dispatcher(database, {"stripe_top_up": top_ups, "stripe_payment": reversals}),
            Dispatcher(
                database, {"stripe_auto_top_up": charging, "stripe_card": outbox_handler(cards.detach)}
            ),
        ]

    async def start_top_up(self, tenant_id: str, new: NewTopUp, actor: str) -> TopUp:
        with _opening_checkout(tenant_id):
            return await self._top_ups.start(tenant_id, new, actor)

    async def start_saving_card(self, tenant_id: str, new: NewCard, actor: str) -> CardPage:
        with _opening_checkout(tenant_id):
            return await self._top_ups.open_page(tenant_id, new, actor)

    async def turn_on_auto_top_up(self, tx: Transaction, tenant_id: str, terms: Terms) -> AutoTopUp:
        """It is reached through here so that a server without Stripe, which would never charge, refuses."""
        return await turn_on(tx, tenant_id, terms)

    async def start_due_charges(self) -> None:
        await start_due_charges(self._database)

    async def check_customer(self, customer_id: str | None) -> None:
        """Refuse a `stripe_customer_id` that Stripe does not know, before an invoice depends on it."""
        try:
            if customer_id := checked_customer_id(customer_id):
                await self._customers.get(customer_id)
        except stripe.StripeError as error:
            message = f"'stripe_customer_id' could not be checked: {describe(error)}"
            raise PaymentsError(message, param="stripe_customer_id") from error

    async def receive_webhook(self, body: bytes, signature: str) -> None:
        assert self._config.webhook_secret
        event = inbox.verified(body, signature, self._config.webhook_secret)
        if event.livemode == (self._config.mode == "live"):
            async with self._database.write() as tx:
                await inbox.receive(tx, event)

    async def look_for_missed_reversals(self) -> None:
        try:
            await self._reversals.look_for_missed()
        except stripe.StripeError as error:
            _log.warning("refunds and disputes could not be listed", cause=describe(error))

    async def close(self) -> None:
        await self._api.close()


@contextmanager
def _opening_checkout(tenant_id: str) -> Iterator[None]:
    try:
        yield
    except stripe.StripeError as error:
        _log.warning("a top-up could not start", tenant=tenant_id, cause=describe(error))
        raise PaymentsError("Stripe cannot be used just now, and nothing was charged.") from error
