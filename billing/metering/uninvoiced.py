"""The rollups that are on no invoice yet."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, select

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.metered import MeteredUsage, with_prices
from saltgate.billing.metering.repository import IS_PRICED, sum_rollups
from saltgate.billing.metering.tables import usage_rollups

_columns = usage_rollups.c


@dataclass(frozen=True)
class Uninvoiced:
    """A tenant's uninvoiced rollups before `until`. Only closed epochs are final, and can be claimed."""

    tenant_id: str
    until: datetime | None = None
    before_epoch: int | None = None

    @classmethod
    async def closed(cls, tx: Transaction, tenant_id: str, until: datetime | None) -> "Uninvoiced":
        epoch = await tx.connection.scalar(select(tenants.c.billing_epoch).where(tenants.c.id == tenant_id))
        return cls(tenant_id, until, epoch)

    async def read(self, tx: Transaction) -> list[MeteredUsage]:
        return await with_prices(tx, await sum_rollups(tx, *self._where, IS_PRICED))

    async def claim(self, tx: Transaction, invoice_id: str) -> None:
        assert self.before_epoch is not None
        await tx.connection.execute(usage_rollups.update().where(*self._where).values(invoice_id=invoice_id))

    @property
    def _where(self) -> list[ColumnElement[bool]]:
        where = [_columns.tenant_id == self.tenant_id, _columns.invoice_id.is_(None)]
        if self.until:
            where.append(_columns.start < self.until)
        if self.before_epoch is not None:
            where.append(_columns.billing_epoch < self.before_epoch)
        return where


async def release_usage(tx: Transaction, tenant_id: str, invoice_id: str) -> None:
    claimed = _columns.tenant_id == tenant_id, _columns.invoice_id == invoice_id
    await tx.connection.execute(usage_rollups.update().where(*claimed).values(invoice_id=None))
