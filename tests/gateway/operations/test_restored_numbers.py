"""A backup is restored, and more documents were issued after it was taken."""

import pytest

from saltgate.billing.core.errors import ConflictError
from saltgate.billing.invoices.credit_notes import create_credit_note
from saltgate.gateway.store import migrate
from tests.support.commands import said
from tests.support.databases import with_books


async def invoice(books):
    caller, price = await books.caller(), await books.price()
    await books.post(books.record(caller, price, output=10**6))
    return await books.invoice(caller)


def credit(invoice):
    return lambda books: books.send(create_credit_note, invoice.id, reason="Outage", amount="1")


@pytest.fixture
def lost(run, new_database_url):
    """An invoice that is in the backup. INV-000003 and CN-000001 are not."""
    migrate(url := new_database_url())
    first, _ = with_books(url, invoice), with_books(url, invoice)
    said(run(f"backup books.backup --database-url {url}"))
    assert (with_books(url, invoice).number, with_books(url, credit(first)).number) == (
        "INV-000003",
        "CN-000001",
    )
    return first


def test_no_number_is_issued_until_the_last_is_confirmed(run, lost, new_database_url):
    option = f"--database-url {(url := new_database_url())}"
    assert "last invoice is number 2" in said(run(f"restore books.backup {option}"))
    for issue in (invoice, credit(lost)):
        with pytest.raises(ConflictError, match="saltgate confirm-numbers"):
            with_books(url, issue)
    assert "warn  invoice numbers" in run(f"doctor --port 0 --model ./none {option}").output
    assert "2 has been used" in said(run(f"confirm-numbers --last-invoice 1 {option}"), 1)
    assert "does not end in a number" in said(run(f"confirm-numbers --last-invoice INV {option}"), 2)
    said(run(f"confirm-numbers --last-invoice INV-000003 {option}"))
    assert with_books(url, invoice).number == "INV-000004"
    with pytest.raises(ConflictError, match="--last-credit-note"):
        with_books(url, credit(lost))
    said(run(f"confirm-numbers --last-credit-note 1 {option}"))
    assert with_books(url, credit(lost)).number == "CN-000002"
    said(run(f"reconcile {option}"))

    said(run(f"backup again.backup {option}"))
    said(run(f"restore again.backup --database-url {(url := new_database_url())}"))
    with pytest.raises(ConflictError):
        with_books(url, invoice)


def test_a_month_closes_by_itself_once_they_are_confirmed(run, lost, new_database_url):
    async def use(books):
        await books.name_seller()
        await books.post(books.record(await books.caller(), await books.price(), output=10**6))

    def close(books):
        return books.close("2027-02-02T00:00:00Z")

    said(run(f"restore books.backup --last-credit-note 1 --database-url {(url := new_database_url())}"))
    with_books(url, use)
    assert with_books(url, close) == []
    said(run(f"confirm-numbers --last-invoice 3 --database-url {url}"))
    assert [one.number for one in with_books(url, close)] == ["INV-000004"]
    said(run(f"reconcile --database-url {url}"))
