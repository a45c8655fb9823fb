import pytest

from gateway.store import migrate
from tests.support.books import Books


@pytest.fixture(scope="session")
def migrated(new_database_url):
    migrate(url := new_database_url())
    return url


@pytest.fixture
async def books(new_database_url, migrated):
    books = Books(new_database_url(copy_of=migrated))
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
