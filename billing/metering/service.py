from collections.abc import Sequence

from billing.accounts.repository import lock_tenants
from billing.amounts import Amount
from billing.caching.repository import add_cache_postings
from billing.ledger.service import charge
from billing.metering import repository
from billing.metering.one_statement import post_in_one_statement
from billing.metering.receipts import add_receipts
from billing.metering.rollups import roll_up
from billing.metering.schemas import Posting
from billing.metering.spending import (
    Spending,
    add_monthly_spending,
    all_time_spending,
    costs_of,
    monthly_totals_of,
)
from billing.store.database import Database
from billing.store.transaction import Transaction


async def post_usage(tx: Transaction, postings: Sequence[Posting]) -> Spending:
    """Store records with their rollups, leases and ledger entries. Posting a record again changes nothing.

    Returns each total that the records count in, as it stands afterwards.
    """
    records = {posting.record.id: posting.record for posting in postings}.values()
    standings = await lock_tenants(tx, {record.tenant_id for record in records})
    stamped = [(record, standings[record.tenant_id].billing_epoch) for record in records]
    added = await repository.add_new_records(tx, stamped)
    if added:
        await repository.add_to_rollups(tx, roll_up(one for one in stamped if one[0].id in added))
    if receipts := [one.receipt for one in postings if one.receipt and one.record.id in added]:
        await add_receipts(tx, receipts)
    await add_cache_postings(tx, {one.record.id: one.cache for one in postings if one.record.id in added})
    by_tenant, by_month = costs_of(record for record in records if record.id in added)
    await charge(tx, standings, by_tenant)
    counted_in = {total: Amount() for record in records for total in monthly_totals_of(record)}
    return await add_monthly_spending(tx, counted_in | by_month) | all_time_spending(standings.values())


async def commit_usage(database: Database, postings: Sequence[Posting]) -> Spending:
    """`post_usage` in a transaction of its own, by the quickest way."""
    if database.is_postgresql and (spending := await post_in_one_statement(database, postings)):
        return spending
    async with database.write() as tx:
        return await post_usage(tx, postings)
