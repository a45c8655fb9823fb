"""Fills an empty database from a backup or another database. It is one transaction, schema and all."""

from collections.abc import AsyncIterable, Mapping, Sequence

import sqlalchemy as sa

from saltgate import migrations
from saltgate.billing.core.errors import ConflictError, InvalidInputError, StoreError
from saltgate.billing.core.store import registry
from saltgate.billing.core.store.installation import mark_as_restored
from saltgate.billing.core.store.transaction import Transaction
from saltgate.gateway.backups.tables import Checksum, Manifest, PortableTable, RowChunk, reflect, table_names

_TRIGGER_FUNCTIONS = sa.text(
    "SELECT DISTINCT tgfoid::regproc::text FROM pg_trigger "
    "WHERE NOT tgisinternal AND tgrelid::regclass::text = ANY (:tables)"
)


def check_revision(manifest: Manifest) -> None:
    if manifest.revision not in migrations.revisions():
        raise InvalidInputError(
            f"the backup is of a database of format {manifest.revision}, which this release does not know; "
            "upgrade Saltgate"
        )


async def load(tx: Transaction, manifest: Manifest, all_rows: AsyncIterable[RowChunk]) -> int:
    """Build the manifest's revision, fill and check it, and migrate on. Returns how many rows it took."""
    if revision := await migrations.lock_schema(tx):
        await _drop_unused_schema(tx, migrations.tables_at(revision))
    await migrations.upgrade_locked(tx, manifest.revision)
    reflected = await _emptied_tables(tx, manifest)
    tables = {table.name: PortableTable(table, manifest.columns[table.name]) for table in reflected}
    sent = {name: Checksum() for name in tables}
    async for rows in all_rows:
        try:
            sent[rows.table].add(await tables[rows.table].insert(tx, rows.packed))
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]  # the rest would quote the row
            raise StoreError(f"cannot write a row of {rows.table}: {cause}") from error
    for name, table in tables.items():
        if await table.checksum(tx) != sent[name]:
            raise StoreError(f"the table {name} does not read back as it was written")
    if tx.is_postgresql:
        await tx.connection.exec_driver_sql("CLOSE ALL")  # a cursor would keep its table from being altered
        await _advance_sequences(tx, reflected)
        for one in reflected:  # or the first queries would be planned as for empty tables
            await tx.connection.exec_driver_sql(f'ANALYZE "{one.name}"')
    await migrations.upgrade_locked(tx)
    # Admission would otherwise wait to hear from the workers of the old database.
    await registry.deregister(tx, await registry.registered_ids(tx))
    await mark_as_restored(tx)
    return sum(checksum.count for checksum in sent.values())


async def _drop_unused_schema(tx: Transaction, rows_when_new: Mapping[str, int]) -> None:
    """Drop a schema that has no data, since it may be of a later revision than the rows to come."""
    tables = await reflect(tx, rows_when_new.keys() & set(await table_names(tx)))
    await _refuse_data(tx, tables, rows_when_new)
    names, functions = [table.name for table in reversed(tables)], []
    if tx.is_postgresql:
        # Not before the first look, which must not hold up a database that is in use.
        await tx.connection.exec_driver_sql("LOCK TABLE " + ", ".join(f'"{name}"' for name in names))
        await _refuse_data(tx, tables, rows_when_new)
        functions = list(await tx.connection.scalars(_TRIGGER_FUNCTIONS, {"tables": names}))
    for name in (*names, migrations.VERSION_TABLE):
        await tx.connection.exec_driver_sql(f'DROP TABLE "{name}"')
    for function in functions:
        await tx.connection.exec_driver_sql(f"DROP FUNCTION {function}")


async def _refuse_data(tx: Transaction, tables: Sequence[sa.Table], rows_when_new: Mapping[str, int]) -> None:
    for table in tables:
        further_row = sa.select(1).select_from(table).offset(rows_when_new[table.name]).limit(1)
        if await tx.connection.scalar(further_row):
            raise ConflictError(
                f"the database to fill already has data (in {table.name}), which is never overwritten; "
                "give one that is new or empty"
            )


async def _emptied_tables(tx: Transaction, manifest: Manifest) -> list[sa.Table]:
    rows_when_new = migrations.tables_at(manifest.revision)
    tables = await reflect(tx, rows_when_new)
    expected = {(table.name, column.name) for table in tables for column in table.c}
    given = {(name, column) for name, columns in manifest.columns.items() for column in columns}
    if odd := expected ^ given:
        raise ConflictError(
            f"the data's schema differs from format {manifest.revision} at {'.'.join(min(odd))}; "
            "it was changed other than by a migration"
        )
    for table in reversed(tables):
        if rows_when_new[table.name]:
            await tx.connection.execute(table.delete())
    return tables


async def _advance_sequences(tx: Transaction, tables: Sequence[sa.Table]) -> None:
    """Move each sequence past the numbers that the rows came with, or it would hand those out again."""
    for table in tables:
        if (column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(f'"{table.name}"', column.name)
            await tx.connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
