"""`commit_usage` takes one statement on PostgreSQL where it can, and must end where `post_usage` does."""

import asyncio
import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from billing.amounts import Amount
from billing.ledger.repository import list_entries
from billing.ledger.schemas import NewCredit
from billing.ledger.service import add_credit
from billing.metering.one_statement import post_in_one_statement
from billing.metering.receipts import delete_expired_receipts, find_receipt
from billing.metering.repository import get_record
from billing.metering.schemas import Posting, Receipt
from billing.metering.service import commit_usage, post_usage
from billing.metering.spending import ALL_TIME, Total
from billing.reconcile import reconcile
from billing.store.transaction import PageRequest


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


async def test_usage_beyond_prepaid_credit_is_written_off(books, use, post):
    caller = await books.caller(billing="prepaid")
    await books.do(add_credit, caller.tenant.id, NewCredit(Amount(3), "first"))
    await post(Posting(books.record(caller, use.price, output=10**6)), Posting(use(output=10**6)))
    entries = (await books.do(list_entries, caller.tenant.id, PageRequest())).data
    assert [(entry.kind, str(entry.amount)) for entry in entries] == [
        ("write_off", "2"),
        ("usage", "5"),
        ("credit", "3"),
    ]
    assert [await books.balance(one) for one in (caller, use.caller)] == ["0", "-5"]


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
    result = await books.do(reconcile)
    assert (result.records, result.differences) == (225, [])
