import stripe
import structlog

from saltgate.billing.core.errors import PaymentsError
from saltgate.billing.core.store.database import Database
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.payments import inbox
from saltgate.billing.payments.api import StripeApi, describe, outbox_handler
from saltgate.billing.payments.customers import Customers
from saltgate.billing.payments.invoices import StripeInvoices
from saltgate.billing.payments.reversals import Reversals
from saltgate.billing.payments.schemas import NewTopUp, StripeConfig, TopUp, checked_customer_id
from saltgate.billing.payments.top_ups import TopUps

_log = structlog.get_logger()


class Payments:
    """All work with Stripe. It has two `dispatchers`, so that a month's invoices hold up no top-up."""

    def __init__(self, database: Database, config: StripeConfig) -> None:
        self._database = database
        self._config = config
        self._api = StripeApi(config)
        self._customers = customers = Customers(database, self._api)
        self._top_ups = TopUps(database, self._api, customers)
        self._reversals = Reversals(database, self._api)
        invoices = outbox_handler(StripeInvoices(database, self._api, customers).sync)
        top_ups, reversals = outbox_handler(self._top_ups.sync), outbox_handler(self._reversals.sync)
        self.dispatchers = [
            Dispatcher(database, {"stripe_invoice": invoices}),
            Dispatcher(database, {"stripe_top_up": top_ups, "stripe_payment": reversals}),
        ]

    async def start_top_up(self, tenant_id: str, new: NewTopUp, actor: str) -> TopUp:
        try:
            return await self._top_ups.start(tenant_id, new, actor)
        except stripe.StripeError as error:
            _log.warning("a top-up could not start", tenant=tenant_id, cause=describe(error))
            raise PaymentsError("Stripe cannot be used just now, and nothing was charged.") from error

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
