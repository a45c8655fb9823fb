"""Billing's periodic jobs. They are safe on any number of workers at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from saltgate.billing.accounting.usage_totals import update_usage_totals
from saltgate.billing.activity.repository import delete_old_refusals
from saltgate.billing.alert_rules.schemas import WebhookSetup
from saltgate.billing.alert_rules.sender import RuleSender
from saltgate.billing.core.errors import ConflictError, StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.invoices.closing import IsRunning, close_months
from saltgate.billing.invoices.overdue import process_overdue
from saltgate.billing.invoices.promotions import expire_promotions
from saltgate.billing.ledger.promotions import tenants_with_promotions_to_expire
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.mail.service import delete_old_mails
from saltgate.billing.metering.receipts import drop_excess_replies
from saltgate.billing.metering.throttling import throttled_write
from saltgate.billing.outbox.config import AlertConfig
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.outbox.messages import give_up
from saltgate.billing.outbox.tenant_dispatcher import TenantDispatcher
from saltgate.billing.payments.repository import delete_old_events
from saltgate.billing.payments.schemas import StripeConfig
from saltgate.billing.users.repository import delete_expired_sign_ins
from saltgate.billing.workers.catalog import Catalog
from saltgate.billing.workers.response_bound import delete_excess_responses
from saltgate.billing.workers.spending_alerts import SpendingMonitor

if TYPE_CHECKING:
    from saltgate.billing.outbox.webhooks import AlertSender
    from saltgate.billing.payments.service import Payments

_ALERTS_RETRIED_FOR = timedelta(days=3)

PeriodicJob = Callable[[], Awaitable[None]]


class BillingJobs:
    """A worker's periodic jobs, with the clients for Stripe, alerts and mail where those are set up."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        alerts: AlertConfig | None,
        stripe: StripeConfig | None,
        mail: MailConfig | None,
        webhook_setup: WebhookSetup,
    ) -> None:
        self._database = database
        self._catalog = catalog
        self.webhook_setup = webhook_setup
        self._tenant_alerts = TenantDispatcher(
            database, "tenant_alert", RuleSender(database, webhook_setup).send
        )
        self._mail_dispatchers: list[Dispatcher] = []
        self._sender: AlertSender | None = None
        self._payments: Payments | None = None
        # Their clients are slow to import, and most workers never need them.
        if alerts:
            from saltgate.billing.outbox import webhooks

            self._sender = webhooks.AlertSender(database, alerts)
        if stripe:
            from saltgate.billing.payments import service

            self._payments = service.Payments(database, stripe)
        if mail:
            from saltgate.billing.notices import service as notices

            self._mail_dispatchers = notices.dispatchers(database, mail)

    @property
    def sends_mail(self) -> bool:
        return bool(self._mail_dispatchers)

    @property
    def takes_payments(self) -> bool:
        return self._payments is not None

    @property
    def payments(self) -> "Payments":
        if self._payments is None:
            raise ConflictError("This server takes no payments: its operator has not set up Stripe.")
        return self._payments

    def jobs(self, is_running: IsRunning, response_bytes: int) -> list[PeriodicJob]:
        """`response_bytes` bounds each tenant's stored responses."""
        database, monitor = self._database, SpendingMonitor(self._database)
        dispatchers = [Dispatcher(database, {"alert": self._sender.send})] if self._sender else []
        dispatchers += self._payments.dispatchers if self._payments else []
        dispatchers += self._mail_dispatchers
        return [
            _every(1, self._tenant_alerts.start_due),
            _every(5, lambda: expire_due_promotions(database)),
            _every(5, lambda: monitor.check(self._catalog.callers())),
            _every(5, lambda: process_overdue(database)),
            _every(30, lambda: close_months(database, is_running)),
            _every(60, lambda: drop_excess_replies(database)),
            _every(60, lambda: delete_excess_responses(database, response_bytes)),
            _every(300, lambda: update_usage_totals(database)),
            _every(3600, lambda: delete_expired_rows(database)),
            *([_every(6 * 3600, self._payments.look_for_missed_reversals)] if self._payments else []),
            *([_every(2, self._payments.start_due_charges)] if self._payments else []),
            *(_every(0.5, dispatcher.deliver_due) for dispatcher in dispatchers),
        ]

    async def close(self) -> None:
        await self._tenant_alerts.close()
        if self._sender:
            await self._sender.close()
        if self._payments:
            await self._payments.close()


async def expire_due_promotions(database: Database) -> None:
    async with database.read() as tx:
        due = await tenants_with_promotions_to_expire(tx)
    for tenant_id in due:
        async with throttled_write(database) as tx:
            await expire_promotions(tx, tenant_id)


async def delete_expired_rows(database: Database) -> None:
    async with database.write() as tx:
        await give_up(tx, "alert", tx.now - _ALERTS_RETRIED_FOR)
        await delete_old_mails(tx)
        await delete_old_events(tx)
        await delete_old_refusals(tx)
        await delete_expired_sign_ins(tx)


def _every(seconds: float, work: Callable[[], Awaitable[object]]) -> PeriodicJob:
    async def job() -> None:
        while True:
            with suppress(StoreError):  # the catalog reports an outage
                await work()
            await asyncio.sleep(seconds)

    return job
