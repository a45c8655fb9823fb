import asyncio
from datetime import datetime

from saltgate.billing.accounts.schemas import Caller
from saltgate.billing.invoices.promotions import expire_promotions
from saltgate.billing.workers.catalog import Catalog
from saltgate.gateway.errors import database_unavailable


class PromotionExpiry:
    """Keeps a request from being admitted on promotional credit that the clock's job has yet to take back."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._expiring = asyncio.Lock()

    async def applied_to(self, caller: Caller, at: datetime) -> Caller:
        if not counts_on_expired_credit(caller, at):
            return caller
        if self._catalog.is_out_of_touch:
            raise database_unavailable()
        async with self._expiring:
            if counts_on_expired_credit(self._catalog.latest(caller), at):
                async with self._catalog.database.write() as tx:
                    await expire_promotions(tx, caller.tenant.id)
                await self._catalog.refresh()
        return self._catalog.latest(caller)


def counts_on_expired_credit(caller: Caller, at: datetime) -> bool:
    ends_at = caller.tenant.promotion_ends_at
    return ends_at is not None and ends_at <= at and caller.tenant.spending_cap is not None
