import asyncio
from contextlib import suppress

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.outbox import messages
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.outbox.messages import Handler, Topic

_TENANTS_AT_ONCE = 64


class TenantDispatcher:
    """Delivers to endpoints that tenants name: to many tenants at once, and one message at a time to each.

    So a slow endpoint delays only its own tenant. Messages that have failed before give way to new ones.
    """

    def __init__(self, database: Database, topic: Topic, handler: Handler) -> None:
        self._database = database
        self._topic: Topic = topic
        self._dispatcher = Dispatcher(database, {topic: handler})
        self.running: dict[str, asyncio.Task[None]] = {}  # by tenant

    async def start_due(self) -> None:
        """Start a delivery for each tenant that has one due and none running, and wait for none of them."""
        room = _TENANTS_AT_ONCE - len(self.running)
        async with self._database.poll() as tx:
            due = await messages.next_of_each_tenant(tx, self._topic, list(self.running), room)
        for tenant_id, message_id in due.items():
            self.running[tenant_id] = asyncio.create_task(self._deliver(tenant_id, message_id))

    async def close(self) -> None:
        """Break off what is running. It is tried again when its claim ends."""
        for task in (tasks := list(self.running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _deliver(self, tenant_id: str, message_id: str) -> None:
        try:
            with suppress(StoreError):  # the catalog reports an outage
                await self._dispatcher.deliver(message_id)
        finally:
            del self.running[tenant_id]
