"""The database's format, as Alembic revisions that run on both SQLite and PostgreSQL."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, func, select

from billing.errors import StoreError
from billing.store.database import Database

_LOCK_ID = int.from_bytes(b"saltgate")


async def upgrade(database: Database, revision: str = "head") -> None:
    """Bring the database to this release's format, or an older one, in one transaction."""
    async with database.write() as tx:
        await tx.connection.run_sync(_upgrade, revision)


def _upgrade(connection: Connection, revision: str) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK_ID)))  # SQLite's write lock does the same
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in known:
        raise StoreError(
            f"the database has format {current}, which this release does not know; upgrade Saltgate"
        )
    command.upgrade(config, revision)
