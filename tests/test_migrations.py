import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

import billing.ledger.tables
import billing.metering.tables  # noqa: F401  (they add their tables to the metadata)
import migrations
from billing.errors import StoreError
from billing.store.columns import metadata
from billing.store.database import Database
from billing.store.installation import salt_secret


@pytest.fixture
async def database(new_database_url):
    database = Database(new_database_url())
    yield database
    await database.close()


async def test_the_migrations_build_the_tables_that_the_code_expects(database):
    await migrations.upgrade(database)
    async with database.read() as tx:
        assert (
            await tx.connection.run_sync(
                lambda sync: compare_metadata(MigrationContext.configure(sync), metadata)
            )
            == []
        )


async def test_migrating_at_once_or_again_changes_nothing(database):
    async with database.read():
        pass
    await asyncio.gather(migrations.upgrade(database), migrations.upgrade(database))
    async with database.read() as tx:
        secret = await salt_secret(tx)
    await migrations.upgrade(database)
    async with database.read() as tx:
        assert (await salt_secret(tx), len(secret)) == (secret, 32)


async def test_a_database_from_a_later_release_is_left_alone(database):
    await migrations.upgrade(database)
    async with database.write() as tx:
        await tx.connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match=r"format 9999.*upgrade Saltgate"):
        await migrations.upgrade(database)
