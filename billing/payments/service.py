from datetime import datetime

import stripe
import structlog

from billing.errors import PaymentsError
from billing.outbox.courier import Courier
from billing.outbox.schemas import Handler, Message
from billing.payments import inbox
from billing.payments.api import StripeApi, describe, failures_for_the_outbox
from billing.payments.customers import Customers
from billing.payments.mirror import InvoiceMirror
from billing.payments.reversals import Reversals
from billing.payments.schemas import NewTopUp, StripeConfig, TopUp
from billing.payments.top_ups import TopUps
from billing.store.database import Database

_log = structlog.get_logger()


class Payments:
    """There are two `couriers`, so that a month's invoices do not hold up a tenant that has just paid."""

    def __init__(self, database: Database, config: StripeConfig) -> None:
        self._database = database
        self._config = config
        self._api = StripeApi(config)
        customers = Customers(database, self._api)
        self._top_ups = TopUps(database, self._api, customers)
        mirror, reversals = InvoiceMirror(database, self._api, customers), Reversals(database, self._api)
        self.couriers = [
            Courier(database, {"stripe_invoice": _handler(mirror.sync)}),
            Courier(
                database,
                {"stripe_top_up": _handler(self._top_ups.sync), "stripe_payment": _handler(reversals.sync)},
            ),
        ]

    async def start_top_up(self, tenant_id: str, new: NewTopUp, actor: str) -> TopUp:
        try:
            return await self._top_ups.start(tenant_id, new, actor)
        except stripe.StripeError as error:
            _log.warning("a top-up could not start", tenant=tenant_id, cause=describe(error))
            raise PaymentsError("Stripe cannot be used just now, and nothing was charged.") from error

    async def receive_webhook(self, body: bytes, signature: str) -> None:
        assert self._config.webhook_secret
        event = inbox.verified(body, signature, self._config.webhook_secret)
        if event.livemode == (self._config.mode == "live"):
            async with self._database.write() as tx:
                await inbox.receive(tx, event)

    async def close(self) -> None:
        await self._api.close()


def _handler(sync: Handler) -> Handler:
    async def handle(message: Message) -> datetime | None:
        with failures_for_the_outbox():
            return await sync(message)

    return handle
