import pytest

import migrations
from tests.support.books import Books


@pytest.fixture
async def books(new_database_url):
    books = Books(new_database_url())
    await migrations.upgrade(books.database)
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
