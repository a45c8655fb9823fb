"""Posting: writing requests' records, and all that follows from them, to the database."""

from collections.abc import Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from saltgate.billing.accounts.repository import lock_tenants
from saltgate.billing.accounts.schemas import LockedTenant
from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.caching.repository import add_cache_postings
from saltgate.billing.content.erased import is_erased
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.ledger.promotions import pay_from_expired
from saltgate.billing.ledger.service import charge
from saltgate.billing.metering import repository, spending
from saltgate.billing.metering.attribution.service import post_by_name, with_kept_names
from saltgate.billing.metering.budget_totals import add_to_totals
from saltgate.billing.metering.one_statement import post_in_one_statement
from saltgate.billing.metering.repository import pruned_before, pruning_horizon
from saltgate.billing.metering.rollups import roll_up
from saltgate.billing.metering.schemas import Posting, UsageRecord
from saltgate.billing.metering.spending import Spending
from saltgate.billing.metering.tables import receipts, usage_rollups


async def post_usage(tx: Transaction, postings: Sequence[Posting], *, is_replay: bool = False) -> Spending:
    """Store records with their rollups, leases and ledger entries. Posting a record again changes nothing.

    Returns each total that the records count in, as it stands afterwards.
    """
    by_id = {posting.record.id: posting.record for posting in postings}
    records = by_id.values()
    tenants = await lock_tenants(tx, {record.tenant_id for record in records})
    # A repeated record adds nothing, but its totals are returned too.
    costs = dict.fromkeys(spending.costs_of(records), Amount())
    calendar = await get_calendar(tx) if spending.need_the_calendar(costs) else Calendar()
    for record in [one for one in records if one.is_attributed and await _is_erased(tx, one, tenants)]:
        by_id[record.id] = replace(record, end_user=None, tags=UNSET)
    named = await with_kept_names(tx, [one for one in records if one.is_attributed], calendar)
    by_id |= {record.id: record for record in named}
    stamped = [(record, tenants[record.tenant_id].billing_epoch) for record in records]
    added = await repository.add_new_records(tx, stamped)
    new = [record for record in records if record.id in added]
    if new:
        if is_replay:
            await _refuse_if_maybe_pruned(tx, new)
        rollups = roll_up(one for one in stamped if one[0].id in added)
        await repository.add_rollups(tx, usage_rollups, rollups)
    with_content = [
        one for one in postings if one.record.id in added and not await _is_erased(tx, one.record, tenants)
    ]
    # Each replaces an expired one with its key, which may not have been deleted yet.
    await tx.put(receipts, *(one.receipt for one in with_content if one.receipt))
    await add_cache_postings(tx, {one.record.id: one.cache for one in with_content})
    costs |= spending.costs_of(new)
    await charge(tx, tenants, spending.by_tenant(costs))
    for record in new:
        if (lapsed_at := tenants[record.tenant_id].promotion_lapsed_at) and record.created_at < lapsed_at:
            await pay_from_expired(tx, record.tenant_id, record.created_at, record.cost)
    totals = await spending.add_monthly_spending(tx, spending.by_month(costs, calendar))
    totals |= await post_by_name(tx, named, [one for one in named if one.id in added], calendar)
    return totals | await add_to_totals(tx, costs) | spending.all_time_spending(tenants.values())


async def commit_usage(database: Database, postings: Sequence[Posting]) -> Spending:
    """`post_usage` in a transaction of its own, by the quickest way."""
    if database.is_postgresql and (totals := await post_in_one_statement(database, postings)):
        return totals
    async with database.contended_write() as tx:
        return await post_usage(tx, postings)


async def _refuse_if_maybe_pruned(tx: Transaction, seemingly_new: Sequence[UsageRecord]) -> None:
    """Refuse records that may have been posted and pruned. Call it after the insert, to see any pruning."""
    if (horizon := await pruning_horizon(tx)) and any(one.created_at < horizon for one in seemingly_new):
        raise ConflictError(f"{pruned_before(horizon)} So this one may have been billed already.")


async def _is_erased(tx: Transaction, record: UsageRecord, locked: Mapping[str, LockedTenant]) -> bool:
    """Whether the request began before its tenant was erased, and so may leave no receipt, hash or name."""
    return locked[record.tenant_id].erased_at is not None and await is_erased(
        tx, record.tenant_id, record.created_at, is_batch=record.tier == "batch"
    )
