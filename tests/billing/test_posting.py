"""`commit_usage` takes one statement on PostgreSQL where it can, and must end where `post_usage` does."""

import asyncio
import os
import random
from collections import Counter
from datetime import datetime, timedelta

import pytest
from msgspec import UNSET
from msgspec.structs import astuple, replace
from sqlalchemy import select, text

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.repository import close_epoch
from saltgate.billing.accounts.schemas import Caller, NewKey
from saltgate.billing.accounts.settings import BillingSettings, billing_settings
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.caching.prefixes import Prefix, block_hashes_of
from saltgate.billing.caching.repository import purge_cache
from saltgate.billing.caching.schemas import CachePosting, CacheReport, CacheUse, Grant, LeaseSpan
from saltgate.billing.caching.tables import cache_uses, leases
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.clock import milliseconds
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.invoices.settling import credit_tenant
from saltgate.billing.ledger.promotions import add_promotion, promotions
from saltgate.billing.ledger.schemas import NewCredit
from saltgate.billing.ledger.service import ledger_entries, list_entries
from saltgate.billing.metering.attribution.erasure import SUMS_BY_NAME
from saltgate.billing.metering.budget_totals import budget_spending, open_totals
from saltgate.billing.metering.one_statement import post_in_one_statement
from saltgate.billing.metering.receipts import delete_expired_receipts, drop_excess_replies, find_receipt
from saltgate.billing.metering.repository import get_record
from saltgate.billing.metering.schemas import Posting, Receipt, Timings
from saltgate.billing.metering.service import commit_usage, post_usage
from saltgate.billing.metering.spending import ALL_TIME, BudgetTotal, Total
from saltgate.billing.metering.tables import monthly_spending, receipts, usage_records, usage_rollups
from saltgate.billing.operations.erasure import erase_tenant
from saltgate.billing.operations.reconcile import reconcile
from saltgate.billing.operations.settings import update_settings
from saltgate.billing.prices.meters import METERS, Meter
from saltgate.billing.workers.jobs import expire_due_promotions
from saltgate.migrations import upgrade
from tests.support.books import Books


@pytest.fixture(params=["quickest", "general"])
def post(books, request):
    if request.param == "general":
        return lambda *postings: books.do(post_usage, postings)
    return lambda *postings: commit_usage(books.database, postings)


async def test_posting_returns_the_totals_also_when_it_is_repeated(books, use, post):
    tenant, key = use.caller.tenant.id, use.caller.key.id
    await post(Posting(use(books.now - timedelta(days=20), uncached=10**6)))
    postings = Posting(replace(use(output=10**6), model="\"quoted' \\ 塩", estimated=True)), Posting(use())
    totals = {
        Total(ALL_TIME, tenant): Amount(6),
        Total("2027-01", tenant): Amount(5),
        Total("2027-01", key): Amount(5),
    }
    assert [await post(*postings) for _ in range(2)] == [totals, totals]
    assert await books.do(get_record, postings[0].record.id) == postings[0].record


async def test_the_usual_case_takes_one_statement(books, use):
    if books.database.is_postgresql:
        postings = [Posting(use(output=1))]
        assert await post_in_one_statement(books.database, postings)
        assert await post_in_one_statement(books.database, postings) is None
    else:
        await books.post(use(output=1))
    assert await books.balance(use.caller) == "-0.000005"


async def test_the_remembered_calendar_is_checked(books, use):
    books.now = datetime.fromisoformat("2027-01-31T20:00Z")
    assert Total("2027-01", use.caller.key.id) in await books.post(use(output=1))
    await books.do(lambda tx: tx.update(billing_settings, settings=BillingSettings(timezone="Asia/Tokyo")))
    assert Total("2027-02", use.caller.key.id) in await books.post(use(output=1))
    if books.database.is_postgresql:
        totals = await post_in_one_statement(books.database, [Posting(use(output=1))])
        assert totals[Total("2027-02", use.caller.key.id)] == Amount("0.00001")


async def test_usage_beyond_prepaid_credit_is_a_debt(books, use, post):
    caller = await books.caller(billing="prepaid")
    await books.do(credit_tenant, caller.tenant.id, NewCredit(Amount(3), "first"))
    await post(Posting(books.record(caller, use.price, output=10**6)), Posting(use(output=10**6)))
    entries = (await books.do(list_entries, caller.tenant.id, PageRequest())).data
    assert [(entry.kind, str(entry.amount)) for entry in entries] == [
        ("usage", "5"),
        ("credit", "3"),
    ]
    assert [await books.balance(one) for one in (caller, use.caller)] == ["-2", "-5"]


async def test_a_tenants_oldest_replies_are_dropped_but_not_a_batchs_or_anothers(books, use, monkeypatch):
    monkeypatch.setattr("saltgate.billing.metering.receipts.MOST_REPLY_BYTES", 10)
    own, other = use.caller, await books.caller()
    senders = [(other, "default"), (own, "batch"), *[(own, "default")] * 4]
    for key, (caller, tier) in enumerate(senders):
        books.advance(seconds=1)
        record = books.record(caller, use.price, tier=tier)
        receipt = Receipt(record.tenant_id, b"%d" % key, b"", record.id, b"reply", books.now + timedelta(1))
        await commit_usage(books.database, [Posting(record, receipt)])
    await drop_excess_replies(books.database)
    found = [await books.do(find_receipt, one.tenant.id, b"%d" % key) for key, (one, _) in enumerate(senders)]
    assert [one.reply for one in found] == [b"reply", b"reply", b"", b"", b"reply", b"reply"]


async def test_a_receipt_lasts_until_it_expires_and_can_then_be_replaced(books, use, post):
    for reply in (b"\0\xff", None):
        record = use()
        receipt = Receipt(record.tenant_id, b"key", b"print", record.id, reply, books.now + timedelta(days=1))
        await post(Posting(record, receipt))
        await books.do(delete_expired_receipts)
        assert await books.do(find_receipt, record.tenant_id, b"key") == receipt
        books.advance(days=1)
        assert await books.do(find_receipt, record.tenant_id, b"key") is None
    await books.do(delete_expired_receipts)
    books.advance(days=-1)
    assert await books.do(find_receipt, record.tenant_id, b"key") is None


async def test_both_ways_at_once_keep_the_books(books, use):
    chance, callers = random.Random(0), [await books.caller() for _ in range(4)]

    async def write(post):
        for _ in range(15):
            counts = {
                "uncached": chance.randrange(3),
                "cache_write": {"5m": 7},
                "output": chance.randrange(99),
            }
            await post(
                [Posting(books.record(one, use.price, **counts)) for one in chance.choices(callers, k=5)]
            )

    others = [type(books)(books.url) for _ in range(2)]
    await asyncio.gather(
        write(lambda postings: books.do(post_usage, postings)),
        *(write(lambda postings, one=one: commit_usage(one.database, postings)) for one in others),
    )
    for other in others:
        await other.database.close()
    result = await reconcile(books.database)
    assert (result.records, result.differences) == (225, [])


@pytest.mark.parametrize(("meanwhile", "kept"), [("renewal", [1, 2]), ("purge", [])])
async def test_leases_respect_what_happened_while_they_waited_for_the_tenant(books, use, meanwhile, kept):
    prefix = Prefix(use.caller.tenant.id, 0, "m", 1, block_hashes_of([0, 0], b"", "m", 1))

    def lease(stop, expires_ms):
        return [
            Posting(use(), None, [CachePosting(Grant(prefix, [LeaseSpan(0, stop, 300, expires_ms)]), [1])])
        ]

    await commit_usage(books.database, lease(1, 1000))
    async with books.database.write() as tx:
        await (
            post_usage(tx, lease(1, 3000)) if meanwhile == "renewal" else purge_cache(tx, prefix.tenant_id)
        )
        longer = asyncio.create_task(commit_usage(books.database, lease(2, 2000)))
        waiting = text("SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))")
        while tx.is_postgresql and not await tx.connection.scalar(waiting):
            assert not longer.done()
    await longer
    assert sorted(await books.do(lambda tx: tx.connection.scalars(select(leases.c.stop)))) == kept


POSTED_TABLES = (
    usage_records,
    usage_rollups,
    monthly_spending,
    budget_spending,
    receipts,
    ledger_entries,
    tenants,
    promotions,
    leases,
    cache_uses,
    *SUMS_BY_NAME,
)


async def posted_rows(tx, tables=POSTED_TABLES):
    """Without the ids of ledger entries and leases, which are random."""
    rows = {}
    for table in tables:
        columns = [one for one in table.c if one not in {ledger_entries.c.id, leases.c.id}]
        rows[table.name] = sorted(map(repr, await tx.connection.execute(select(*columns))))
    return rows


def random_cache_posting(chance, record, epoch):
    """Of so few prompts and expiries that leases often renew and supersede each other, also in one batch."""
    tokens = [0, 0, *[chance.randrange(2)] * 2]
    hashes = block_hashes_of(tokens, b"%d" % epoch, "m", 1)
    prefix = Prefix(record.tenant_id, epoch, "m", 1, hashes, "m" * chance.choice([0, 12, 24]))
    hour = milliseconds(record.finished_at) // 3_600_000
    spans = [
        LeaseSpan(*sorted(chance.choices(range(5), k=2)), chance.choice([300, 3600]), expiry * 3_600_000)
        for expiry in chance.choices(range(hour, hour + 3), k=chance.randrange(4))
    ]
    whose = new_id("use", record.created_at), record.tenant_id, record.key_id, record.price_id
    snapshots = chance.choice([None, [2]])
    use = CacheUse(*whose, hour, 1, hashes, 2, record.tokens, spans[:1], spans[1:], record.tier, snapshots)
    grant = Grant(prefix, spans) if chance.random() < 0.9 else None
    return CachePosting(grant, chance.sample(range(5), 3), chance.choice([None, use]))


def random_posting(chance, books, caller, price, epochs):
    ago = timedelta(minutes=chance.choice([0, 0, 1, 20, 400]), microseconds=chance.randrange(10**6))
    record = books.record(
        caller,
        price,
        books.now - ago,
        chance.choice(["default", "priority", "flex", "batch", "reserved"]),
        chance.choice([UNSET, {"rerank": chance.randint(1, 9)}]),
        cache_write={ttl: chance.randint(1, 99) for ttl in chance.sample(["5m", "1h"], chance.randrange(3))},
        **{name: chance.choice([0, 1, 10**6]) for name in ("uncached", "cache_read", "output")},
    )
    details = {"timings": Timings(chance.random(), 0.5), "cache": CacheReport(16, 32), "estimated": True}
    record = chance.choice([record, record, replace(record, **details), record.waived()])
    if ago.microseconds % 5 == 0:
        record = replace(
            record, end_user=f"é{ago.microseconds % 7}", tags=["a", "b"][: ago.seconds % 7] or UNSET
        )
    reply, expiry = chance.choice([None, chance.randbytes(9)]), books.now + timedelta(days=1)
    receipt = Receipt(record.tenant_id, chance.randbytes(8), b"print", record.id, reply, expiry)
    cache = [
        random_cache_posting(chance, record, one) for one in chance.choices(epochs, k=chance.randrange(3))
    ]
    return Posting(record, receipt if chance.random() < 0.1 else None, cache)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MONEY_SEEDS", "1"))))
async def test_one_statement_leaves_what_the_general_path_does(postgres, monkeypatch, seed):
    """Two copies of a database take the same random postings, across the end of a month in Kathmandu."""
    monkeypatch.setitem(METERS, "rerank", Meter("reranking", "searches", 1000))
    chance, quick = random.Random(seed), Books(postgres.new_database())
    quick.now = datetime.fromisoformat("2027-01-31T00:00Z")
    await upgrade(quick.database)
    await quick.send(update_settings, timezone="Asia/Kathmandu")
    price = await quick.price(unit_rates={"rerank": "2.5"})
    callers = [await quick.caller(billing=billing) for billing in ("postpaid", "prepaid", "prepaid")]
    callers.append(Caller(callers[0].tenant, await quick.do(issue_key, callers[0].tenant.id, NewKey())))
    expiry = quick.now + timedelta(hours=chance.randint(5, 30))
    await quick.send(add_promotion, callers[1].tenant.id, amount="9999", reference="r", expires_at=expiry)
    await quick.database.close()
    general = Books(postgres.new_database(copy_of=quick.url))

    earlier, ways, epochs = [], Counter(), [0]
    for step in range(60):
        quick.now = general.now = quick.now + timedelta(minutes=chance.randrange(80), microseconds=777)
        closing = chance.choice(callers).tenant.id if chance.random() < 0.2 else None
        tenant, key = astuple(chance.choice(callers))
        day = Calendar("Asia/Kathmandu").day_of(quick.now)
        span, model = chance.choice([day, day.month]), chance.choice(["", "m", "another"])
        total = BudgetTotal(tenant.id, chance.choice([tenant, key]).id, model, span.start, span.end)
        for books in (quick, general):
            await books.do(open_totals, [total])
            await expire_due_promotions(books.database)
            if closing:
                await books.do(close_epoch, closing)
            if step == 20:  # half of the grants that follow are from before the purge
                epochs = [0, (await books.do(purge_cache, callers[0].tenant.id)).cache_epoch]
            if step == 50:
                await erase_tenant(books.database, callers[2].tenant.id, "test")
        some = chance.choices(callers, k=chance.randint(1, 6))
        postings = [random_posting(chance, quick, caller, price, epochs) for caller in some]
        repeated = [chance.choice(earlier)] if earlier and chance.random() < 0.15 else []
        earlier, postings = earlier + postings, postings + repeated

        totals = await post_in_one_statement(quick.database, postings)
        ways["one statement" if totals else "declined"] += 1
        assert (totals or await quick.do(post_usage, postings)) == await general.do(post_usage, postings)
        assert await quick.do(posted_rows, [leases]) == await general.do(posted_rows, [leases])

    assert await quick.do(posted_rows) == await general.do(posted_rows)
    assert (ways["one statement"] >= 30, ways["declined"] >= 1) == (True, True), ways
    for books in (quick, general):
        await books.assert_reconciled()
        await books.database.close()
