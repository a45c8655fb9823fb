"""The rollups that are on no invoice yet."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import BigInteger, ColumnElement, func, select

from billing.accounts.tables import tenants
from billing.amounts import Amount
from billing.metering.metered import Metered
from billing.metering.rollups import REQUEST_METER
from billing.metering.tables import usage_rollups
from billing.prices.repository import get_prices
from billing.store.transaction import Transaction

_columns = usage_rollups.c


@dataclass(frozen=True)
class Uninvoiced:
    """A tenant's, before `until`. Only those of closed epochs stand still, so only they can be claimed."""

    tenant_id: str
    until: datetime | None = None
    before_epoch: int | None = None

    @classmethod
    async def closed(cls, tx: Transaction, tenant_id: str, until: datetime | None) -> "Uninvoiced":
        epoch = await tx.connection.scalar(select(tenants.c.billing_epoch).where(tenants.c.id == tenant_id))
        return cls(tenant_id, until, epoch)

    async def read(self, tx: Transaction) -> list[Metered]:
        groups = [_columns[name] for name in ("start", "price_id", "tier", "meter", "ttl")]
        query = select(*groups, func.sum(_columns.quantity).cast(BigInteger)).group_by(*groups)
        rows = (await tx.connection.execute(query.where(*self._where, _columns.meter != REQUEST_METER))).all()
        prices = await get_prices(tx, {row[1] for row in rows})
        return [Metered(start, prices[price_id], *rest) for start, price_id, *rest in rows]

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


def costs_by_quarter(usage: Iterable[Metered]) -> dict[datetime, Amount]:
    """Earliest first."""
    costs: dict[datetime, Amount] = defaultdict(Amount)
    for metered in usage:
        costs[metered.start] += metered.cost
    return dict(sorted(costs.items()))
