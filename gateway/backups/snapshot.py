"""Reads a whole database. It is not migrated first, so that one can be backed up before an upgrade."""

from collections.abc import AsyncIterator
from typing import Self

import migrations
from billing.errors import StoreError
from billing.store.transaction import Transaction
from gateway.backups.contents import Manifest, Rows
from gateway.backups.tables import PortableTable, pack, reflect, table_names


class Snapshot:
    """`left_out` are the tables that no migration made, which a restore would have no place for."""

    def __init__(
        self, tx: Transaction, revision: str, tables: list[PortableTable], left_out: list[str]
    ) -> None:
        self.manifest = Manifest(revision, tx.now, {table.name: table.columns for table in tables})
        self.left_out = left_out
        self.row_count = 0  # so far
        self._tx = tx
        self._tables = tables

    @classmethod
    async def of(cls, tx: Transaction) -> Self:
        """`tx` must see one state of the database throughout."""
        if (revision := await migrations.revision_of(tx)) is None:
            raise StoreError("this database is empty; give the server's --data-dir or --database-url")
        ours, found = migrations.tables_at(revision), set(await table_names(tx))
        if missing := ours.keys() - found:
            raise StoreError(f"this database has lost its table {min(missing)}")
        tables = [PortableTable(table, table.c.keys()) for table in await reflect(tx, ours)]
        return cls(tx, revision, tables, sorted(found - {*ours, migrations.VERSION_TABLE}))

    async def rows(self) -> AsyncIterator[Rows]:
        for table in self._tables:
            async for rows in table.read(self._tx):
                self.row_count += len(rows)
                yield Rows(table.name, pack(rows))
