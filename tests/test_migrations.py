import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

import saltgate.gateway.app  # noqa: F401  (it imports every table into the metadata)
from saltgate import migrations
from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.accounts.limits import Limits, TenantLimits
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import salt_secret
from saltgate.billing.metering.partitions.catalog import is_partition
from saltgate.billing.operations.reconcile import Reconciliation, reconcile
from saltgate.billing.workers.catalog import Catalog


@pytest.fixture
async def database(new_database_url):
    database = Database(new_database_url())
    yield database
    await database.close()


async def test_the_migrations_build_the_tables_that_the_code_expects(database):
    await migrations.upgrade(database)
    options = {"include_name": lambda name, kind, _: kind != "table" or not is_partition(name)}
    async with database.read() as tx:
        differences = await tx.connection.run_sync(
            lambda sync: compare_metadata(MigrationContext.configure(sync, opts=options), metadata)
        )
    assert differences == []


def test_the_files_names_give_the_revisions_in_alembics_order():
    scripts = ScriptDirectory(migrations.FOLDER).walk_revisions()
    assert migrations.revisions() == [script.revision for script in scripts]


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


AT, START = "'2027-01-31 23:59:59.000000'", "'2027-01-31 23:45:00.000000'"
RATES, TOKENS = """'{"input": "1", "output": "5", "cache_read": "1"}'""", """'{"output": 1}'"""
LINE = f"'t', {START}, 0, 'k', 'm', 'default', 'p'"
FORMAT_1_ROWS = [
    f"tenants VALUES ('t', 'Acme', 'USD', 'postpaid', '-0.000005', 0, {AT})",
    f"api_keys VALUES ('k', 't', 'n', 'h', :hash, {AT}, 0, NULL)",
    f"prices VALUES ('p', 'm', 'USD', {RATES}, 0, false, {AT}, {AT}, 0, NULL, NULL, NULL)",
    f"usage_records VALUES ('r', 't', 'k', 'm', '/', 'completed', 'default', {TOKENS}, 'p', '0.000005', "
    f"'USD', 0, {AT}, {AT})",
    f"usage_rollups VALUES ({LINE}, 'request', '', 1), ({LINE}, 'output', '', 1)",
    f"ledger_entries VALUES ('l', 't', 'usage', 'tenant', 'revenue', '0.000005', 'USD', {AT}, NULL)",
]


async def test_a_database_of_format_1_opens_whole(database):
    await migrations.upgrade(database, "0001")
    async with database.write() as tx:
        if database.is_postgresql:
            await tx.connection.execute(text("SET LOCAL timezone = 'UTC'"))
        for rows in FORMAT_1_ROWS:
            await tx.connection.execute(text(f"INSERT INTO {rows}"), {"hash": hash_secret("old")})
    await migrations.upgrade(database)
    assert await reconcile(database) == Reconciliation(tenants=1, records=1)
    await (catalog := Catalog(database)).refresh()
    caller = catalog.caller("old")
    assert (caller.tenant.limits, caller.key.limits, caller.tenant.spending_cap) == (
        TenantLimits(),
        Limits(),
        None,
    )
