"""Tables as the database has them, whatever its revision, with rows in a form that suits both kinds."""

import hashlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from types import GenericAlias
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.types import NullType, TypeEngine

from billing.amounts import Amount, encode_amount, restore_amount
from billing.store.columns import AmountColumn, TimeColumn
from billing.store.transaction import Transaction

_ROWS_AT_ONCE = 1000
_BLOBS_AT_ONCE = 16  # each may be of megabytes

_encoder = msgspec.msgpack.Encoder(enc_hook=encode_amount)

Row = tuple[Any, ...]


@dataclass
class Checksum:
    """Of rows in any order, since the two kinds of database sort text differently."""

    count: int = 0
    total: int = 0

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.count += 1
            self.total += int.from_bytes(hashlib.sha256(pack(row)).digest())


class PortableTable:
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
        query = sa.select(
            *(
                one.cast(sa.Text) if isinstance(self._types[one.name], sa.JSON) else one
                for one in self._table.c
            )
        ).execution_options(yield_per=_BLOBS_AT_ONCE if has_blobs else _ROWS_AT_ONCE)
        async with tx.connection.stream(query) as result:
            async for rows in result.partitions():
                yield list(map(tuple, rows))

    async def insert(self, tx: Transaction, packed: bytes) -> list[Row]:
        rows: list[Row] = self._decoder.decode(packed)
        await tx.connection.execute(
            self._table.insert(), [dict(zip(self.columns, row, strict=True)) for row in rows]
        )
        return rows

    async def checksum(self, tx: Transaction) -> Checksum:
        checksum = Checksum()
        async for rows in self.read(tx):
            checksum.add(rows)
        return checksum


async def reflect(tx: Transaction, names: Collection[str]) -> list[sa.Table]:
    """Each after those that it refers to."""
    metadata = sa.MetaData()
    await tx.connection.run_sync(lambda connection: metadata.reflect(connection, only=list(names)))
    return [table for table in metadata.sorted_tables if table.name in names]


async def table_names(tx: Transaction) -> list[str]:
    return await tx.connection.run_sync(lambda connection: sa.inspect(connection).get_table_names())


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
