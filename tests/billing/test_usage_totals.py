import asyncio
from datetime import timedelta
from itertools import combinations

from sqlalchemy import select

from saltgate.billing.accounting.tables import usage_totals
from saltgate.billing.accounting.usage_totals import update_usage_totals, usage_between
from saltgate.billing.core.amounts import Amount
from saltgate.billing.operations.reconcile import reconcile


async def totals(books):
    async with books.database.read() as tx:
        return [
            str(one) for one in await tx.connection.scalars(select(usage_totals.c.charged).order_by("until"))
        ]


async def test_any_range_has_the_sum_of_its_entries_however_far_the_totals_go(books, use):
    tenant_id, other, charged = use.caller.tenant.id, await books.caller(), {}
    for step, minutes in enumerate([0, 7, 8, 1, 600, 20, 9]):
        books.advance(minutes=minutes)
        await books.post(record := use(output=10**step), books.record(other, use.price, output=3))
        charged[books.now] = record.cost
    ends = [None, *list(charged)[1:6], books.now + timedelta(days=1)]
    for _ in range(2):
        for start, end in [*combinations(ends, 2), (ends[1], None)]:
            expected = Amount.sum(
                cost for at, cost in charged.items() if (start or at) <= at < (end or ends[-1])
            )
            assert await books.do(usage_between, tenant_id, start, end) == {tenant_id: expected}
            assert (await books.do(usage_between, None, start, end))[tenant_id] == expected
        await asyncio.gather(update_usage_totals(books.database), update_usage_totals(books.database))
    assert len(await totals(books)) == 2 * 3  # the last two entries have not settled
    await books.assert_reconciled()


async def test_totals_that_missed_an_entry_are_reported_and_made_again(books, use):
    await books.post(use(output=10**6))
    books.advance(hours=1)
    await update_usage_totals(books.database)
    books.advance(hours=-1)
    await books.post(use(output=10**6))
    books.advance(hours=1)
    [difference] = (await reconcile(books.database)).differences
    assert difference.endswith("the ledger charges 10 for usage, but its totals say 5")
    for expected in ([], ["10"]):
        await update_usage_totals(books.database)
        assert await totals(books) == expected
        await books.assert_reconciled()
