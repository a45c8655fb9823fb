from collections import defaultdict
from collections.abc import Sequence

from billing.accounts.repository import lock_tenants
from billing.amounts import Amount
from billing.ledger.service import charge
from billing.metering import repository
from billing.metering.receipts import add_receipts
from billing.metering.rollups import roll_up
from billing.metering.schemas import Posting
from billing.metering.spending import Spending, add_monthly_spending, all_time_spending, monthly_totals_of
from billing.store.transaction import Transaction


async def post_usage(tx: Transaction, postings: Sequence[Posting]) -> Spending:
    """Store records with their rollups and ledger entries. Posting a record again changes nothing.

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

    by_tenant: dict[str, Amount] = defaultdict(Amount)
    by_month: Spending = defaultdict(Amount)
    for record in records:
        cost = record.cost if record.id in added else Amount()
        for total in monthly_totals_of(record):
            by_month[total] += cost
        if cost:
            by_tenant[record.tenant_id] += cost
    await charge(tx, standings, by_tenant)
    return await add_monthly_spending(tx, by_month) | all_time_spending(standings.values())
