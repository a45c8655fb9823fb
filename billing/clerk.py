"""The work that the clock calls for. It is safe on any number of workers at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from billing.activity.repository import delete_old_refusals
from billing.alerts.schemas import AlertConfig
from billing.alerts.watcher import Watcher
from billing.catalog import Catalog
from billing.errors import ConflictError, StoreError
from billing.invoices.closing import close_months
from billing.invoices.overdue import chase_overdue
from billing.outbox.courier import Courier
from billing.outbox.repository import give_up
from billing.payments.repository import delete_old_events
from billing.payments.schemas import StripeConfig
from billing.promotions.repository import tenants_with_promotions_to_expire
from billing.promotions.service import expire_promotions
from billing.store.database import Database
from billing.users.repository import delete_expired_sign_ins

if TYPE_CHECKING:
    from billing.alerts.sender import AlertSender
    from billing.payments.service import Payments

_ALERTS_RETRIED_FOR = timedelta(days=3)

Job = Callable[[], Awaitable[None]]


class Clerk:
    def __init__(
        self, database: Database, catalog: Catalog, alerts: AlertConfig | None, stripe: StripeConfig | None
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._sender: AlertSender | None = None
        self._payments: Payments | None = None
        # Their clients are slow to import, and most workers never need them.
        if alerts:
            from billing.alerts import sender

            self._sender = sender.AlertSender(database, alerts)
        if stripe:
            from billing.payments import service

            self._payments = service.Payments(database, stripe)

    @property
    def takes_payments(self) -> bool:
        return self._payments is not None

    @property
    def payments(self) -> "Payments":
        if self._payments is None:
            raise ConflictError("This server takes no payments: its operator has not set up Stripe.")
        return self._payments

    def jobs(self) -> list[Job]:
        database, watcher = self._database, Watcher(self._database)
        couriers = [Courier(database, {"alert": self._sender.send})] if self._sender else []
        couriers += self._payments.couriers if self._payments else []
        return [
            _every(5, lambda: expire_due_promotions(database)),
            _every(5, lambda: watcher.look(self._catalog.callers())),
            _every(5, lambda: chase_overdue(database)),
            _every(30, lambda: close_months(database)),
            _every(3600, lambda: tidy_up(database)),
            *(_every(0.5, courier.deliver_due) for courier in couriers),
        ]

    async def close(self) -> None:
        if self._sender:
            await self._sender.close()
        if self._payments:
            await self._payments.close()


async def expire_due_promotions(database: Database) -> None:
    async with database.read() as tx:
        due = await tenants_with_promotions_to_expire(tx)
    for tenant_id in due:
        async with database.write() as tx:
            await expire_promotions(tx, tenant_id)


async def tidy_up(database: Database) -> None:
    async with database.write() as tx:
        await give_up(tx, "alert", tx.now - _ALERTS_RETRIED_FOR)
        await delete_old_events(tx)
        await delete_old_refusals(tx)
        await delete_expired_sign_ins(tx)


def _every(seconds: float, work: Callable[[], Awaitable[object]]) -> Job:
    async def job() -> None:
        while True:
            with suppress(StoreError):  # the catalog reports an outage
                await work()
            await asyncio.sleep(seconds)

    return job
