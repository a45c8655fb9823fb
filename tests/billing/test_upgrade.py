"""Books that the release with database format 0011 wrote, and the invoices that it showed for them.

Months end in Los Angeles. A postpaid tenant with a plan and budgets used 4 in mid-October, 4 on the evening
of its last day (since pruned) and 10 on that of November. A prepaid tenant with 25% tax had 2 written off,
and has a promotion that lapsed with 9 left and one that has 17 left.
"""

import json
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

from saltgate.billing.accounts.keys import issue_key
from saltgate.billing.accounts.schemas import Caller, NewKey, Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.invoices.contracts.commitments import create_commitment
from saltgate.billing.invoices.documents.content import invoice_content
from saltgate.billing.invoices.schemas import Invoice
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.service import entries_of_kinds
from saltgate.billing.metering.spending import spent_in
from saltgate.billing.prices.schemas import Price
from saltgate.billing.prices.tables import prices
from tests.support.books import Books, amounts
from tests.support.commands import said

SAMPLE = Path(__file__).with_name("format-0011.backup")

at = datetime.fromisoformat


@pytest.fixture
def restored(new_database_url, run):
    url = new_database_url()
    said(run(f"restore {SAMPLE} --database-url {url}"))
    said(run(f"confirm-numbers --last-invoice INV-000002 --database-url {url}"))
    said(run(f"reconcile --database-url {url}"))
    return url


@pytest.fixture
async def books(restored):
    books = Books(restored)
    books.now = at("2026-11-30T18:00-08:00")
    yield books
    await books.assert_reconciled()
    await books.database.close()


async def test_usage_on_old_invoices_draws_a_commitment_down(books):
    postpaid, _ = await books.all(tenants, Tenant)
    commitment = await books.send(
        create_commitment, postpaid.id, amount="100", months=1, first_month="2026-10"
    )
    assert str(commitment.used) == "6.59"  # 8, less 1.41 that the plan included


async def test_old_books_open_whole_and_go_on(books):
    shown = [
        {"invoice": one, "facts": invoice_content(one).facts, "rows": invoice_content(one).rows}
        for one in await books.all(invoices, Invoice)
    ]
    expected = json.loads(SAMPLE.with_suffix(".invoices.json").read_bytes())
    found = json.loads(msgspec.json.encode(shown, enc_hook=encode_amount))
    for one, old in zip(found, expected, strict=True):  # invoices have gained fields since
        assert one | {"invoice": {name: one["invoice"][name] for name in old["invoice"]}} == old

    postpaid, prepaid = await books.all(tenants, Tenant)
    months = "2026-10", "2026-11", "2026-12"
    assert [str(await books.do(spent_in, month, postpaid.id)) for month in months] == ["8", "10", "0"]
    assert [str(one.amount) for one in await books.do(entries_of_kinds, prepaid.id, ["write_off"])] == ["2"]
    assert (str(prepaid.balance), str(prepaid.left_to_spend)) == ("127", "105")
    assert prepaid.promotion_ends_at == at("2030-01-01T00:00Z")

    [price], caller = (
        await books.all(prices, Price),
        Caller(prepaid, await books.do(issue_key, prepaid.id, NewKey())),
    )
    await books.post(books.record(caller, price, at("2026-11-04T00:00Z"), uncached=2 * 10**6))
    assert await books.balance(caller) == "127"
    invoice, statement = await books.close("2026-12-01T00:15-08:00")
    assert amounts(invoice) == [("usage", "10"), ("fee", "31"), ("included_credit", "-2")]
    assert (amounts(statement)[:2], str(statement.total)) == ([("usage", "6"), ("promotion", "-6")], "0")
