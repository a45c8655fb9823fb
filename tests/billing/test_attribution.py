import random
from collections import Counter
from datetime import timedelta

import msgspec
import pytest
from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.core.amounts import Amount, encode_amount, restore_amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.transaction import PageRequest
from saltgate.billing.metering import top_names
from saltgate.billing.metering.attribution.names import LONGEST_NAME, MOST_NAMES, OTHERS, recorded_name
from saltgate.billing.metering.attribution.service import open_end_user
from saltgate.billing.metering.attribution.tables import attributed_spending, attributed_usage
from saltgate.billing.metering.filters import RecordFilter
from saltgate.billing.metering.one_statement import post_in_one_statement
from saltgate.billing.metering.pruning import prune_records
from saltgate.billing.metering.query import UsageQuery
from saltgate.billing.metering.repository import list_records
from saltgate.billing.metering.schemas import Posting, Receipt
from saltgate.billing.metering.service import post_usage
from saltgate.billing.metering.spending import EndUserTotal
from saltgate.billing.metering.summary import usage_summary
from saltgate.billing.operations.erasure import erase_end_user, erase_tenant
from saltgate.billing.operations.reconcile import reconcile


class Shop:
    """A tenant that makes requests for its end users."""

    def __init__(self, books, caller, price):
        self.books, self.caller, self.price, self.id = books, caller, price, caller.tenant.id

    def record(self, end_user=None, *tags, output=10, at=None):
        record = self.books.record(self.caller, self.price, at, uncached=3, output=output)
        return replace(record, end_user=end_user, tags=list(tags) or msgspec.UNSET)

    async def summary(self, kind="end_user", compare=False, **query):
        query = UsageQuery(tenant_id=self.id, group_by=[kind], **query)
        return await self.books.do(usage_summary, query, compare=compare)

    async def requests_by(self, kind="end_user", **query):
        summary = await self.summary(kind, **query)
        if kind == "end_user":
            assert Amount.sum(group.current.cost for group in summary.data) == summary.totals.cost
        return {getattr(group, kind): group.current.requests for group in summary.data}

    async def listed(self, **wanted):
        page = await self.books.do(list_records, PageRequest(), self.id, wanted=RecordFilter(**wanted))
        return page.data


@pytest.fixture
async def shop(books):
    return Shop(books, await books.caller(), await books.price())


async def everything(books):
    async with books.database.read() as tx:
        names = await tx.connection.run_sync(lambda sync: sync.dialect.get_table_names(sync))
        tables = [metadata.tables[name] for name in names if name in metadata.tables]
        return str([(await tx.connection.execute(select(table))).all() for table in tables])


def test_odd_names_stay_apart_and_can_be_stored():
    sent = ["a", " a", "a\0", "a\0\0", "a\n", "a\ud800", "a\udc00", "\u202ea", OTHERS, "x" * 300, "x" * 301]
    names = list(map(recorded_name, sent))
    assert len(set(names)) == len(sent)
    assert OTHERS not in names
    assert all(name.isprintable() and len(name) <= LONGEST_NAME for name in names)
    assert list(map(recorded_name, names)) == names
    assert recorded_name("Zoë <z@example.com>") == "Zoë <z@example.com>"


async def test_end_users_add_up_and_tags_overlap(books, shop):
    ann = shop.record("ann", "prod", 'é"%', output=500)
    await books.post(ann, shop.record("bob", "prod"), shop.record(None, "Prod"))
    totals = await books.post(ann, shop.record("bob"), shop.record(), shop.record("cy", output=1))
    assert totals[EndUserTotal(shop.id, "2027-01", "ann")] == ann.cost
    await books.post(Shop(books, await books.caller(), shop.price).record("ann", "prod"))

    assert await shop.requests_by() == {"ann": 1, "bob": 2, "cy": 1, None: 2}
    assert await shop.requests_by(top=1) == {"ann": 1, OTHERS: 3, None: 2}
    assert await shop.requests_by(end_user="bob") == {"bob": 2}
    assert await shop.requests_by("tag") == {"prod": 2, "Prod": 1, 'é"%': 1, None: 3}
    assert (await shop.summary("tag")).totals.requests == 6
    assert (await books.report(tenant_id=shop.id, tag='é"%', by_class=True)).totals.cost == ann.cost
    assert (await books.report(end_user="ann")).totals.requests == 2
    with pytest.raises(InvalidInputError, match="cannot go with an end user"):
        await shop.summary("tag", end_user="ann")

    first = await shop.summary(top=2, after="")
    last = await shop.summary(top=2, after=first.next_after)
    assert (first.has_more, first.next_after, last.has_more) == (True, "bob", False)
    assert {group.end_user for group in last.data} == {"cy", OTHERS, None}

    assert [len(await shop.listed(tag=tag)) for tag in ("prod", 'é"%', "pro")] == [2, 1, 0]
    assert await shop.listed(tag="prod", end_user="ann") == [ann]
    await books.assert_reconciled()


async def test_exports_keep_names_as_text(books, shop):
    await books.post(shop.record("=1+1", "a,b", "x;=2"), shop.record("bob"))
    wanted = RecordFilter(tag="a,b")
    [row] = await books.export("usage", "jsonl", records=wanted)
    assert (row["end_user"], row["tags"]) == ("=1+1", '["a,b","x;=2"]')
    [row] = await books.export("usage", "csv", records=wanted)
    assert (row["end_user"], row["tags"]) == ("'=1+1", '["a,b","x;\'=2"]')


@pytest.mark.parametrize("most_candidates", [0, 25_000])
async def test_the_top_spenders_of_any_range(books, shop, monkeypatch, most_candidates):
    monkeypatch.setattr(top_names, "_MOST_CANDIDATES", most_candidates)
    chance, began = random.Random(1), books.now
    days = [began + timedelta(days=chance.randrange(40)) for _ in range(150)]
    records = [shop.record(f"u{chance.randrange(60)}", output=chance.randrange(10**6), at=at) for at in days]
    books.advance(days=41)
    await books.post(*records)
    for first, length in ((0, 40), (3, 2), (12, 10)):
        start, costs = began + timedelta(days=first), Counter()
        end = start + timedelta(days=length)
        for record in records:
            costs[record.end_user] += record.cost.fraction * (start <= record.created_at < end)
        summary = await shop.summary(top=3, start=start, end=end, compare=True)
        listed = [group.end_user for group in summary.data if group.end_user != OTHERS]
        assert listed == [name for name, _ in costs.most_common(3)]
        assert Amount.sum(group.previous.cost for group in summary.data) == summary.previous.totals.cost


async def test_usage_past_the_bound_counts_under_others(books, shop, monkeypatch):
    monkeypatch.setitem(MOST_NAMES, "end_user", 2)
    monkeypatch.setitem(MOST_NAMES, "tag", 1)
    await books.post(shop.record("ann", "a"))
    await books.post(shop.record("bob"), shop.record("cy", "a", "b", "c"))
    await books.post(shop.record("di"))
    await books.post(shop.record("ann"))
    assert await books.do(open_end_user, shop.id, "2027-01", "ed") is None
    assert await books.do(open_end_user, shop.id, "2027-01", "flo", past_bound=True) == Amount()
    await books.post(shop.record("flo"))
    assert await shop.requests_by() == {"ann": 2, "bob": 1, "flo": 1, OTHERS: 2}
    assert await shop.requests_by("tag") == {"a": 2, OTHERS: 1, None: 4}
    books.advance(days=31)
    await books.post(shop.record("di"))
    assert (await shop.requests_by())["di"] == 1
    await books.assert_reconciled()


async def test_names_take_no_further_round_trip(books, shop):
    if not books.database.is_postgresql:
        pytest.skip("only PostgreSQL has round trips")
    one, two = shop.record("ann", "a"), shop.record("ann", "a")
    receipt = Receipt(shop.id, b"key", b"print", two.id, b"", books.now)
    for posting, spent in ((Posting(one), one.cost), (Posting(two, receipt), one.cost + two.cost)):
        totals = await post_in_one_statement(books.database, [posting])
        assert totals[EndUserTotal(shop.id, "2027-01", "ann")] == spent
        assert await books.do(post_usage, [posting]) == totals
    await books.assert_reconciled()


async def test_an_erased_end_user_stays_erased(books, shop, monkeypatch, tmp_path):
    monkeypatch.setattr("saltgate.billing.metering.attribution.erasure.RECORDS_AT_ONCE", 1)
    await books.post(shop.record("ann@x"))
    books.advance(days=40)
    await prune_records(books.database, timedelta(days=30), tmp_path)
    await books.post(shop.record("ann@x", "a"), shop.record("ann@x"), shop.record("bob"))
    running, spooled = shop.record("ann@x"), shop.record("ann@x")
    books.advance(seconds=1)
    assert (await erase_end_user(books.database, shop.id, "ann@x", "test")).requests == 3
    await books.post(running)
    await books.do(post_usage, [Posting(spooled)], is_replay=True)
    assert "ann@x" not in await everything(books)
    books.advance(seconds=1)
    await books.post(shop.record("ann@x"))
    assert await shop.requests_by() == {"ann@x": 1, "bob": 1, OTHERS: 5}
    await books.assert_reconciled()


async def test_a_tenants_erasure_covers_its_names(books, shop):
    other = Shop(books, await books.caller(), shop.price)
    await books.post(shop.record("ann@x", "team@x"), other.record("bob"))
    late = shop.record("cy@x", "team@x")
    await books.post(shop.record("meanwhile", at=books.now + timedelta(seconds=1)))
    assert (await erase_tenant(books.database, shop.id, "test")).attributions == 1
    await books.post(late)
    assert "@x" not in await everything(books)
    assert (await shop.requests_by(), await other.requests_by()) == ({None: 2, "meanwhile": 1}, {"bob": 1})
    await books.assert_reconciled()


async def test_reconcile_finds_usage_under_the_wrong_name(books, shop):
    await books.post(shop.record("ann", "a"))
    await books.do(lambda tx: tx.update(attributed_usage, attributed_usage.c.name == "a", name="b"))
    await books.do(
        lambda tx: tx.update(attributed_spending, attributed_spending.c.name == "ann", spent=Amount())
    )
    assert [one.partition(": ")[2] for one in (await reconcile(books.database)).differences] == [
        "its usage by tag at 2027-01-15T12:00:00+00:00 is not that of its records",
        "its spending by end user in 2027-01 is not that of its usage",
        "its spending by tag in 2027-01 is not that of its usage",
    ]


async def test_a_spooled_record_without_the_fields_replays(books, shop):
    line = msgspec.json.encode(Posting(shop.record()), enc_hook=encode_amount).replace(
        b'"end_user":null,', b""
    )
    assert b"end_user" not in line
    posting = msgspec.json.decode(line, type=Posting, dec_hook=restore_amount)
    await books.do(post_usage, [posting], is_replay=True)
    assert await shop.requests_by() == {None: 1}
