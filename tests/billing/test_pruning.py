import asyncio
from datetime import timedelta

import pytest
from sqlalchemy import text

from saltgate.admin_ui.pages.first_steps import first_steps
from saltgate.billing.core.clock import round_down
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.exports import usage as usage_export
from saltgate.billing.exports.schemas import Selection
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.ledger.service import ledger_entries
from saltgate.billing.metering import pruning
from saltgate.billing.metering.metered import metered_in_buckets
from saltgate.billing.metering.partitions.making import make_partitions
from saltgate.billing.metering.replay import replay_orphan
from saltgate.billing.metering.schemas import Posting, Receipt, UsageRecord
from saltgate.billing.metering.service import commit_usage
from saltgate.billing.metering.spool import Spool, read_spool
from saltgate.billing.metering.tables import usage_records
from saltgate.billing.operations.reconcile import Reconciliation, reconcile

MILLION, DAY = 10**6, timedelta(days=1)


def horizon_at(books, moment):
    return round_down(moment, DAY if books.database.is_postgresql else timedelta(minutes=15))


@pytest.fixture
async def prune(books, tmp_path, monkeypatch):
    """On PostgreSQL the first days have partitions, and later ones go row by row."""
    await make_partitions(books.database)
    monkeypatch.setattr(pruning, "RECORDS_AT_ONCE", 2)
    return lambda days: pruning.prune_records(books.database, days * DAY, tmp_path)


async def test_the_books_stay_whole_and_uninvoiced_usage_is_still_billed(books, use, prune):
    await books.post(*(use(uncached=1, cache_write={"5m": MILLION}) for _ in range(3)))
    await books.invoice(use.caller)
    await books.post(use(output=MILLION), books.record(use.caller, use.price, tier="batch", output=MILLION))
    books.advance(days=20, minutes=7)
    horizon = horizon_at(books, books.now - 10 * DAY)
    await books.post(
        use(horizon - timedelta(microseconds=1), output=MILLION), kept := use(horizon, output=MILLION)
    )

    async def figures():
        documents = await books.all(invoices, Invoice), await books.all(ledger_entries, LedgerEntry)
        return documents, await books.report(by_class=True), await books.export("usage", "focus")

    before = await figures()
    together = await asyncio.gather(prune(10), prune(10))
    assert ({one.before for one in together}, sum(one.records for one in together)) == ({horizon}, 6)
    assert await books.all(usage_records, UsageRecord) == [kept]
    assert await figures() == before
    assert str((await books.invoice(use.caller)).total) == "17.5"
    assert await reconcile(books.database) == Reconciliation(tenants=1, records=1, pruned_records=6)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_real_difference_is_still_named(books, use, prune, when):
    await books.post(lost := use(output=MILLION), use(output=MILLION))
    books.advance(days=2)
    damage, named = {
        "before": (f"DELETE FROM usage_records WHERE id = '{lost.id}'", "ledger charges 10 for usage, but"),
        "after": (
            "UPDATE usage_rollups SET quantity = 7 WHERE meter = 'output'",
            "7, but its records come to 2000000",
        ),
    }[when]
    if when == "after":
        await prune(1)
    await books.do(lambda tx: tx.connection.execute(text(damage)))
    differences = (await reconcile(books.database)).differences
    await prune(1)
    assert any(named in one for one in differences), differences
    assert sorted((await reconcile(books.database)).differences) == sorted(differences)


async def test_a_spool_here_holds_pruning_back_and_one_from_afar_is_not_billed_twice(
    books, use, prune, tmp_path
):
    await books.post(posted := use(output=MILLION))
    here, afar = Spool(tmp_path, "wrk_here").create(), Spool(tmp_path / "afar", "wrk_afar").create()
    here.append([Posting(posted), Posting(use(output=MILLION))])
    books.advance(days=5)
    afar.append([Posting(posted), Posting(use(output=MILLION))])
    assert await prune(1) == pruning.Pruned(horizon_at(books, posted.created_at), "spool", 0)
    await replay_orphan(books.database, here)
    here.close(delete=True)
    assert (await prune(1)).records == 2
    await replay_orphan(books.database, afar)
    afar.close(delete=True)
    assert await books.balance(use.caller) == "-15"
    assert read_spool(tmp_path / "afar/wrk_afar.v1.rejected") == ([Posting(posted)], [])
    await books.assert_reconciled()


async def test_a_record_stays_while_a_retry_may_be_answered_from_it(books, use, prune):
    record = use(output=1)
    receipt = Receipt(record.tenant_id, b"key", b"", record.id, b"reply", books.now + 7 * DAY)
    await commit_usage(books.database, [Posting(record, receipt)])
    books.advance(days=6)
    assert await prune(1) == pruning.Pruned(horizon_at(books, record.created_at), "idempotency_key", 0)
    books.advance(days=1)
    assert await prune(1) == pruning.Pruned(horizon_at(books, books.now - DAY), None, 1)
    assert (await books.do(first_steps, None))[-1].is_done


async def test_what_needs_deleted_records_is_refused(books, use, prune):
    other, start = await books.caller(), books.now
    await books.post(use(output=1))
    books.advance(days=2)
    await books.post(use(output=2), books.record(other, use.price, output=3))
    horizon = (await prune(1)).before
    with pytest.raises(InvalidInputError, match=rf"before {horizon:%FT%T}Z .* Set 'from'"):
        await books.export("usage", "csv")
    assert len(await books.export("usage", "csv", start=horizon)) == 2
    assert len(await books.export("usage", "csv", tenant_id=other.tenant.id)) == 1
    span = use.caller.tenant.id, start, start + DAY
    with pytest.raises(InvalidInputError, match="wider buckets"):
        await books.do(metered_in_buckets, *span, timedelta(minutes=1))
    assert len(await books.do(metered_in_buckets, *span, timedelta(hours=1))) == 2


async def test_an_export_that_pruning_overtakes_fails(books, use, prune, monkeypatch):
    monkeypatch.setattr(usage_export, "BATCH", 1)
    await books.post(use(output=1), use(output=2))
    books.advance(days=2)
    await anext(batches := usage_export.usage_rows(books.database, Selection()))
    await prune(1)
    with pytest.raises(InvalidInputError, match="have been deleted"):
        await anext(batches)
