from collections import defaultdict
from collections.abc import Sequence

from billing.accounts.repository import lock_tenants
from billing.amounts import Amount
from billing.ledger import service as ledger
from billing.metering import repository
from billing.metering.rollups import roll_up
from billing.metering.schemas import UsageRecord
from billing.store.transaction import Transaction


async def post_usage(tx: Transaction, records: Sequence[UsageRecord]) -> None:
    """Store records with their rollups and ledger entries. Posting a record again changes nothing."""
    epochs = await lock_tenants(tx, {record.tenant_id for record in records})
    added = await repository.add_new_records(tx, records, epochs)
    if not added:
        return
    await repository.add_to_rollups(tx, roll_up(added, epochs))
    costs: dict[str, Amount] = defaultdict(Amount)
    for record in added:
        costs[record.tenant_id] += record.cost
    for tenant_id, cost in costs.items():
        if cost:
            await ledger.post(tx, tenant_id, "usage", cost)
