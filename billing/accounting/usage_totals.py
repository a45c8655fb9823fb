"""Running totals of the ledger's usage entries, so that no report reads millions of them.

Rollups would not do. They go by the time of admission, so usage that is recorded late changes their past.
"""

from collections import defaultdict
from datetime import datetime, timedelta

import structlog
from sqlalchemy import ColumnElement, func, select

from saltgate.billing.accounting.tables import IS_USAGE, unindexed, usage_totals
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import QUARTER_HOUR, UNIX_EPOCH, round_down, round_up
from saltgate.billing.core.ids import first_id
from saltgate.billing.core.store.columns import SumAmounts
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction, matching
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.metering.throttling import throttled_write

_SETTLED_AFTER = timedelta(minutes=15)  # for slow commits, and hosts whose clocks are behind

_log = structlog.get_logger()


def entered_between(start: datetime | None, end: datetime | None) -> list[ColumnElement[bool]]:
    """Conditions on ledger entries. They are on the id, which holds the time and has the index."""
    since = [ledger_entries.c.id >= first_id("led", start)] if start else []
    return since + ([ledger_entries.c.id < first_id("led", end)] if end else [])


async def usage_between(
    tx: Transaction, tenant_id: str | None, start: datetime | None, end: datetime | None
) -> dict[str, Amount]:
    """What each tenant was charged in a range. Only entries that no total covers are read."""
    totalled = await _totalled_until(tx)
    first, last = round_up(start or UNIX_EPOCH), min(round_down(end or totalled), totalled)
    if first >= last:
        return await _sum_entries(tx, tenant_id, start, end)
    charged = defaultdict(Amount, await _totals_at(tx, tenant_id, last))
    if start:
        for one, before in (await _totals_at(tx, tenant_id, first)).items():
            charged[one] -= before
    for since, until in ((start or first, first), (last, end)):
        if since != until:
            for one, amount in (await _sum_entries(tx, tenant_id, since, until)).items():
                charged[one] += amount
    return {one: amount for one, amount in charged.items() if amount}


async def update_usage_totals(database: Database) -> None:
    """Add the quarters of an hour that have settled. Any number of workers may do so at once."""
    while await _add_next_quarter(database):
        pass
    async with database.snapshot() as tx:
        if await _are_in_step(tx):
            return
    # An entry was dated within what had been totalled, as when a clock is set back.
    _log.warning("the totals of usage have missed an entry, and will be made again")
    async with database.write() as tx:
        await lock_installation(tx)
        await tx.delete(usage_totals)


async def _are_in_step(tx: Transaction) -> bool:
    charged = defaultdict(Amount, await usage_between(tx, None, None, None))
    spent = await tx.connection.execute(select(tenants.c.id, tenants.c.spent))
    return all(charged[tenant_id] == amount for tenant_id, amount in spent)


async def _add_next_quarter(database: Database) -> bool:
    async with database.snapshot() as tx:
        start = await _totalled_until(tx)
        settled = entered_between(start, round_down(tx.now - _SETTLED_AFTER))
        query = select(ledger_entries.c.created_at).where(IS_USAGE, *settled).order_by(ledger_entries.c.id)
        if (first := await tx.connection.scalar(query.limit(1))) is None:
            return False
        until = round_down(first) + QUARTER_HOUR
        before, added = await _totals_at(tx, None, start), await _sum_entries(tx, None, start, until)
    rows = [
        {"tenant_id": tenant_id, "until": until, "charged": before.get(tenant_id, Amount()) + amount}
        for tenant_id, amount in added.items()
    ]
    async with throttled_write(database) as tx:
        await lock_installation(tx)
        if await _totalled_until(tx) == start:
            await tx.connection.execute(usage_totals.insert(), rows)
    return True


async def _totalled_until(tx: Transaction) -> datetime:
    return await tx.connection.scalar(select(func.max(usage_totals.c.until))) or UNIX_EPOCH


async def _totals_at(tx: Transaction, tenant_id: str | None, moment: datetime) -> dict[str, Amount]:
    latest = (
        select(usage_totals.c.charged)
        .where(usage_totals.c.tenant_id == tenants.c.id, usage_totals.c.until <= moment)
        .order_by(usage_totals.c.until.desc())
        .limit(1)
    )
    query = select(tenants.c.id, latest.scalar_subquery()).where(*matching(tenants, id=tenant_id))
    return {one: charged for one, charged in await tx.connection.execute(query) if charged}


async def _sum_entries(
    tx: Transaction, tenant_id: str | None, start: datetime | None, end: datetime | None
) -> dict[str, Amount]:
    owner = unindexed(ledger_entries.c.tenant_id)
    where = IS_USAGE, *matching(ledger_entries, tenant_id=tenant_id), *entered_between(start, end)
    query = select(owner, SumAmounts(ledger_entries.c.amount)).where(*where).group_by(owner)
    return dict((await tx.connection.execute(query)).all())
