"""The database's format, as Alembic revisions that run on both SQLite and PostgreSQL."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, column, create_engine, func, inspect, select, table

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.moved import refuse_if_moved
from saltgate.billing.core.store.transaction import Transaction

FOLDER = Path(__file__).parent
VERSION_TABLE = "alembic_version"

_LOCK_ID = int.from_bytes(b"saltgate")


def revisions() -> list[str]:
    """Those that this release knows, newest first. Each file's name begins with its revision."""
    return sorted((path.stem.partition("_")[0] for path in FOLDER.glob("versions/[0-9]*.py")), reverse=True)


async def revision_of(tx: Transaction) -> str | None:
    """`None` for an empty database. Raises `StoreError` for one that this release must leave alone."""
    await refuse_if_moved(tx)
    if not await tx.connection.run_sync(lambda one: inspect(one).has_table(VERSION_TABLE)):
        return None
    current: str | None = await tx.connection.scalar(
        select(column("version_num")).select_from(table(VERSION_TABLE))
    )
    if current and current not in revisions():
        raise StoreError(
            f"the database has format {current}, which this release does not know; upgrade Saltgate"
        )
    return current


async def upgrade(database: Database, revision: str = "head") -> str | None:
    """Bring the database to this release's format, or an older one, in one transaction.

    Returns the format that it had. Of those who start together one does the work, and the rest find it done.
    """
    async with database.read() as tx:
        if (found := await revision_of(tx)) == revisions()[0]:
            return found
    async with database.write() as tx:
        found = await lock_schema(tx)
        await upgrade_locked(tx, revision)
    return found


async def lock_schema(tx: Transaction) -> str | None:
    """Wait for whoever is changing the schema, and return the revision that they left."""
    if tx.is_postgresql:  # SQLite's write lock does the same
        await tx.connection.execute(select(func.pg_advisory_xact_lock(_LOCK_ID)))
        await _check_encoding(tx)
    return await revision_of(tx)


async def _check_encoding(tx: Transaction) -> None:
    """Today's rows may fit another, but then a tenant's first text that does not would be refused."""
    if (found := await tx.connection.scalar(select(func.current_setting("server_encoding")))) != "UTF8":
        raise StoreError(
            f"the database has the encoding {found}; "
            "make one with `createdb --encoding UTF8 --template template0`"
        )


async def upgrade_locked(tx: Transaction, revision: str = "head") -> None:
    await tx.connection.run_sync(_run_alembic, revision)


@cache
def tables_at(revision: str) -> Mapping[str, int]:
    """The tables of a new database of that revision, and how many rows each starts with."""
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        _run_alembic(connection, revision)
        tables = {
            name: connection.execute(select(func.count()).select_from(table(name))).scalar_one()
            for name in inspect(connection).get_table_names()
            if name != VERSION_TABLE
        }
    engine.dispose()
    return tables


def _run_alembic(connection: Connection, revision: str) -> None:
    # Imported here, since most starts find the database up to date.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    command.upgrade(config, revision)
