"""Moves the embedded database to PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saltgate import migrations
from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.core.store.moved import mark_as_moved
from saltgate.billing.metering.replay import replay_orphan
from saltgate.billing.metering.spool import Spool, owners_in, spool_folder
from saltgate.gateway.backups.loading import load
from saltgate.gateway.backups.tables import Snapshot


async def move(source: Database, target: Database, data_dir: Path, actor: str) -> Snapshot:
    """Copy `source` into `target`, and only then mark it as moved. Returns what was copied."""
    async with source.snapshot() as tx:
        await Snapshot.of(tx)  # it refuses what cannot be moved
        installation = await installation_id(tx)
    with _spools_of_stopped_server(spool_folder(data_dir, installation)) as spools:
        await migrations.upgrade(source)
        for spool in spools:
            await replay_orphan(source, spool)
        # With the write lock, so that nothing gets into the old file between the copy and the mark.
        async with source.write(actor) as old:
            snapshot = await Snapshot.of(old)
            async with target.write(actor) as new:
                await load(new, snapshot.manifest, snapshot.rows())
                await audit(new, "database.move", None, installation)
            await mark_as_moved(old, snapshot.manifest.columns, str(target))
    return snapshot


@contextmanager
def _spools_of_stopped_server(folder: Path) -> Iterator[list[Spool]]:
    """Lock the folder's spools, and delete them if the block ends well. Refuses while a server runs."""
    spools, is_done = list(Spool.adopt_orphans(folder)), False
    try:
        if owners_in(folder) - {spool.worker_id for spool in spools}:
            raise ConflictError("a server is running on this database; stop it, and move the database then")
        yield spools
        is_done = True
    finally:
        for spool in spools:
            spool.close(delete=is_done)
