"""What is copied: tables as the database has them, whatever its revision, and their rows."""

import hashlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from types import GenericAlias
from typing import Any, Self

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from sqlalchemy.types import NullType, TypeEngine

from saltgate import migrations
from saltgate.billing.core.amounts import Amount, encode_amount, restore_amount
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.partitions.catalog import is_partition
from saltgate.billing.metering.partitions.locks import hold_partitions

_ROWS_AT_ONCE = 1000
_BLOBS_AT_ONCE = 16  # each may be of megabytes

_encoder = msgspec.msgpack.Encoder(enc_hook=encode_amount)

Row = tuple[Any, ...]


class Manifest(Struct, frozen=True):
    """A backup's first frame: the schema's revision, and each table's columns in the order of its rows."""

    revision: str
    taken_at: datetime
    columns: dict[str, list[str]]


class RowChunk(Struct, frozen=True):
    """A backup's frame of rows, as MessagePack arrays. A table comes after those that it refers to.

    Amounts are decimal text, JSON is its text, and times are timestamps, whichever database they came from.
    """

    table: str
    packed: bytes


@dataclass
class Checksum:
    """A checksum of rows in any order, since the two kinds of database sort text differently."""

    count: int = 0
    total: int = 0

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.count += 1
            self.total += int.from_bytes(hashlib.sha256(pack(row)).digest())


class PortableTable:
    """Reads and writes a table's rows in a form that is the same on SQLite and PostgreSQL."""

    def __init__(self, reflected: sa.Table, columns: Sequence[str]) -> None:
        self.name = str(reflected.name)
        self.columns = list(map(str, columns))
        self._types = {name: reflected.c[name].type for name in columns}
        forms = {name: _form_of(stored) for name, stored in self._types.items()}
        self._table = sa.table(self.name, *(sa.column(name, form) for name, (form, _) in forms.items()))
        row = GenericAlias(tuple, tuple(value | None for _, value in forms.values()))
        self._decoder = msgspec.msgpack.Decoder(GenericAlias(list, row), dec_hook=restore_amount)

    async def read(self, tx: Transaction) -> AsyncIterator[list[Row]]:
        has_blobs = any(isinstance(one, sa.LargeBinary) for one in self._types.values())
        as_json = {name for name, stored in self._types.items() if isinstance(stored, sa.JSON)}
        columns = (one.cast(sa.Text) if one.name in as_json else one for one in self._table.c)
        at_once = _BLOBS_AT_ONCE if has_blobs else _ROWS_AT_ONCE
        query = sa.select(*columns).execution_options(yield_per=at_once)
        async with tx.connection.stream(query) as result:
            async for rows in result.partitions():
                yield list(map(tuple, rows))

    async def insert(self, tx: Transaction, packed: bytes) -> list[Row]:
        rows: list[Row] = self._decoder.decode(packed)
        values = [dict(zip(self.columns, row, strict=True)) for row in rows]
        await tx.connection.execute(self._table.insert(), values)
        return rows

    async def checksum(self, tx: Transaction) -> Checksum:
        checksum = Checksum()
        async for rows in self.read(tx):
            checksum.add(rows)
        return checksum


async def reflect(tx: Transaction, names: Collection[str]) -> list[sa.Table]:
    """The named tables as the database has them, each after those that it refers to."""
    metadata = sa.MetaData()
    await tx.connection.run_sync(lambda connection: metadata.reflect(connection, only=list(names)))
    return [table for table in metadata.sorted_tables if table.name in names]


async def table_names(tx: Transaction) -> list[str]:
    """Without the partitions of records, which are read and written through their table."""
    names = await tx.connection.run_sync(lambda connection: sa.inspect(connection).get_table_names())
    return [name for name in names if not is_partition(name)]


def pack(rows: Row | list[Row]) -> bytes:
    return _encoder.encode(rows)


def _form_of(stored: TypeEngine[Any]) -> tuple[TypeEngine[Any], type]:
    """How a column is read and written, and the type of its values. SQLite's amounts are text already."""
    if isinstance(stored, sa.JSON):
        return NullType(), str  # never parsed, so that numbers stay exact and null differs from NULL
    if isinstance(stored, sa.DateTime):
        return TimeColumn(), datetime
    if isinstance(stored, sa.NUMERIC):
        return AmountColumn(), Amount
    return stored, stored.python_type


class Snapshot:
    """One state of the database. `left_out` are tables that no migration made, which cannot be restored.

    The database is not migrated first, so that one can be backed up before an upgrade.
    """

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
        """Begin to read the database in `tx`, which must see one state of it throughout."""
        with suppress(sa.exc.ProgrammingError):  # the checks below name a table that is missing
            async with tx.connection.begin_nested():
                await hold_partitions(tx)
        if (revision := await migrations.revision_of(tx)) is None:
            raise StoreError("this database is empty; give the server's --data-dir or --database-url")
        ours, found = migrations.tables_at(revision), set(await table_names(tx))
        if missing := ours.keys() - found:
            raise StoreError(f"this database has lost its table {min(missing)}")
        tables = [PortableTable(table, table.c.keys()) for table in await reflect(tx, ours)]
        return cls(tx, revision, tables, sorted(found - {*ours, migrations.VERSION_TABLE}))

    async def rows(self) -> AsyncIterator[RowChunk]:
        for table in self._tables:
            async for rows in table.read(self._tx):
                self.row_count += len(rows)
                yield RowChunk(table.name, pack(rows))
