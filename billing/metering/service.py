from collections.abc import Sequence

from billing.accounts.repository import lock_tenants
from billing.amounts import Amount
from billing.caching.repository import add_cache_postings
from billing.erasure.late import not_erased
from billing.errors import ConflictError
from billing.ledger.service import charge
from billing.metering import repository
from billing.metering.one_statement import post_in_one_statement
from billing.metering.pruned import pruned_before, pruning_horizon
from billing.metering.receipts import add_receipts
from billing.metering.rollups import roll_up
from billing.metering.schemas import Posting, UsageRecord
from billing.metering.spending import (
    Spending,
    add_monthly_spending,
    all_time_spending,
    costs_of,
    monthly_totals_of,
)
from billing.metering.tables import usage_rollups
from billing.store.database import Database
from billing.store.transaction import Transaction


async def post_usage(tx: Transaction, postings: Sequence[Posting], *, is_replay: bool = False) -> Spending:
    """Store records with their rollups, leases and ledger entries. Posting a record again changes nothing.

    Returns each total that the records count in, as it stands afterwards.
    """
    records = {posting.record.id: posting.record for posting in postings}.values()
    standings = await lock_tenants(tx, {record.tenant_id for record in records})
    stamped = [(record, standings[record.tenant_id].billing_epoch) for record in records]
    added = await repository.add_new_records(tx, stamped)
    if added:
        if is_replay:
            await _refuse_forgotten(tx, [record for record in records if record.id in added])
        quantities = roll_up(one for one in stamped if one[0].id in added)
        await repository.add_quantities(tx, usage_rollups, quantities)
    with_content = await not_erased(tx, (one for one in postings if one.record.id in added), standings)
    if receipts := [one.receipt for one in with_content if one.receipt]:
        await add_receipts(tx, receipts)
    await add_cache_postings(tx, {one.record.id: one.cache for one in with_content})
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


async def _refuse_forgotten(tx: Transaction, seemingly_new: Sequence[UsageRecord]) -> None:
    """After their insertion, so that a pruning meanwhile is noticed too."""
    if (horizon := await pruning_horizon(tx)) and any(one.created_at < horizon for one in seemingly_new):
        raise ConflictError(f"{pruned_before(horizon)} So this one may have been billed already.")
