import pytest
from sqlalchemy import select

from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import installation


async def test_a_write_on_the_connection_of_a_poll_is_still_all_or_nothing(migrated_url):
    database, revision = Database(migrated_url, statement_seconds=30), select(installation.c.revision)

    async def write_and_fail():
        async with database.write() as tx:
            await tx.connection.execute(installation.update().values(revision=before + 1))
            raise ZeroDivisionError

    async with database.poll() as tx:
        before = await tx.connection.scalar(revision)
    with pytest.raises(ZeroDivisionError):
        await write_and_fail()
    async with database.poll() as tx:
        assert await tx.connection.scalar(revision) == before
    await database.close()
