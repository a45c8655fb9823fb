import pytest

from tests.support.books import Books


@pytest.fixture
async def books(migrated_url):
    books = Books(migrated_url)
    await books.name_seller()
    yield books
    await books.database.close()


@pytest.fixture
async def use(books):
    """Makes records for one tenant at the usual rates."""
    caller, price = await books.caller(), await books.price()

    def record(at=None, **counts):
        return books.record(caller, price, at, **counts)

    record.caller, record.price = caller, price
    return record
