from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, Generic, TypeVar

from msgspec import Struct
from sqlalchemy import Column, ColumnElement, Executable, Select, Table, Update, bindparam, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from saltgate.billing.core.errors import InvalidInputError, NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.durability import WRITE_TO_THE_LOG
from saltgate.billing.core.warnings import ChangeWarning

MAX_PAGE_SIZE = 1000
SYSTEM_ACTOR = "saltgate"

T = TypeVar("T")
Row = TypeVar("Row", bound=Struct)
Insert = postgresql.Insert | sqlite.Insert
OnConflict = Callable[[Insert], Executable]


class Page(Struct, Generic[T], frozen=True):
    """A page of a list, newest first. Pass `next_cursor` as `cursor` for more; it is null on the last."""

    data: list[T]
    next_cursor: str | None


@dataclass(frozen=True)
class PageRequest:
    limit: int = 100
    cursor: str | None = None

    def __post_init__(self) -> None:
        if self.cursor and not is_id(self.cursor):
            raise InvalidInputError.of("cursor", "must be the 'next_cursor' of an earlier page.")


@dataclass(frozen=True)
class Transaction:
    """An open transaction, the time at which all that it does happens, and on whose behalf.

    Its helpers read a table's rows into a struct whose fields are named after the columns.
    """

    connection: AsyncConnection
    now: datetime
    actor: str
    warnings: list[ChangeWarning] = field(default_factory=list)

    @property
    def is_postgresql(self) -> bool:
        return self.connection.dialect.name == "postgresql"

    def warn(self, kind: str, message: str) -> None:
        """Note a likely mistake. The console asks before it commits; the API and commands pass it on."""
        self.warnings.append(ChangeWarning(kind, message))

    async def end_durably(self) -> None:
        """Have the commit wait until all that was read is durable. A `contended_write` shows before it is."""
        if self.is_postgresql:
            await self.connection.exec_driver_sql(WRITE_TO_THE_LOG)

    def upsert(self, table: Table, on_conflict: OnConflict) -> Executable:
        """An INSERT that says what to do on a conflict. Building one is slow, so each is built once."""
        return _upsert(self.connection.dialect.name, table, on_conflict)

    async def scalar_one(self, statement: Executable, values: dict[str, Any] | None = None) -> Any:
        """The value from a statement that returns exactly one row."""
        return (await self.connection.execute(statement, values)).scalar_one()

    async def add(self, table: Table, row: Struct, **more: object) -> None:
        await self.connection.execute(_insert(table), values_of(row) | more)

    async def add_new(self, table: Table, /, **values: object) -> bool:
        """Insert a row and return true, unless it would repeat a unique key."""
        return await self.connection.scalar(self.upsert(table, skip_existing), values) is not None

    async def put(self, table: Table, *rows: Struct) -> None:
        """Insert rows, each in place of any that has its primary key."""
        if rows:
            await self.connection.execute(self.upsert(table, replace_existing), list(map(values_of, rows)))

    async def save(self, table: Table, row: Struct, **more: object) -> None:
        values = values_of(row) | more
        await self.connection.execute(_update_by_id(table), {"row_id": values.pop("id"), **values})

    async def update(self, table: Table, /, *where: ColumnElement[bool], **values: object) -> int:
        """Set `values` in the matching rows, and return their number."""
        return (await self.connection.execute(table.update().where(*where).values(values))).rowcount

    async def delete(self, table: Table, *where: ColumnElement[bool]) -> int:
        """Delete the matching rows, and return their number."""
        return (await self.connection.execute(table.delete().where(*where))).rowcount

    async def delete_some(self, key: Column[Any], limit: int, *where: ColumnElement[bool]) -> bool:
        """Delete up to `limit` matching rows of the table of `key`, and return whether there may be more."""
        return await self.delete(key.table, *where, key.in_(select(key).where(*where).limit(limit))) == limit

    async def all(
        self, table: Table, struct: type[Row], *where: ColumnElement[bool], limit: int | None = None
    ) -> list[Row]:
        """The matching rows, newest first."""
        query = _newest_first(table, struct)
        query = query.where(*where) if where else query
        return await self._read(table, struct, query if limit is None else query.limit(limit))

    async def first(self, table: Table, struct: type[Row], *where: ColumnElement[bool]) -> Row | None:
        return next(iter(await self.all(table, struct, *where)), None)

    async def get(self, table: Table, struct: type[Row], row_id: str, *where: ColumnElement[bool]) -> Row:
        query = _by_id(table, struct).where(*where) if where else _by_id(table, struct)
        found = is_id(row_id) and await self._read(table, struct, query, row_id=row_id)
        if not found:
            raise NotFoundError(f"There is no {table.info['noun']} with the id {row_id!r}.")
        return found[0]

    async def id_of(self, table: Table, id_or_name: str) -> str:
        column, noun = table.c.id if is_id(id_or_name) else table.c.name, table.info["noun"]
        found = list(await self.connection.scalars(select(table.c.id).where(column == id_or_name).limit(2)))
        if len(found) > 1:
            raise InvalidInputError(f"Several {noun}s are called {id_or_name!r}; give the id instead.")
        if not found:
            raise NotFoundError(f"There is no {noun} with the id or name {id_or_name!r}.")
        return str(found[0])

    async def page(
        self, table: Table, struct: type[Row], request: PageRequest, *where: ColumnElement[bool]
    ) -> Page[Row]:
        older = [table.c.id < request.cursor] if request.cursor else []
        rows: list[Any] = await self.all(table, struct, *where, *older, limit=request.limit + 1)
        return Page(rows[: request.limit], rows[request.limit - 1].id if len(rows) > request.limit else None)

    async def _read(self, table: Table, struct: type[Row], query: Select[Any], **values: str) -> list[Row]:
        names, result = _fields(table, struct), await self.connection.execute(query, values)
        return [struct(**dict(zip(names, row, strict=True))) for row in result.all()]


@cache
def _fields(table: Table, struct: type[Struct]) -> tuple[str, ...]:
    """The struct's fields, in the order of the table's columns."""
    return tuple(sorted(struct.__struct_fields__, key=table.c.keys().index))


@cache
def _newest_first(table: Table, struct: type[Struct]) -> Select[Any]:
    """SQLAlchemy walks each new statement to find its SQL, and passes a whole table in one step."""
    names = _fields(table, struct)
    columns = [table] if len(names) == len(table.c) else list(table.c[names])
    return select(*columns).order_by(table.c.id.desc())


@cache
def _by_id(table: Table, struct: type[Struct]) -> Select[Any]:
    return _newest_first(table, struct).where(table.c.id == bindparam("row_id"))


@cache
def _insert(table: Table) -> Executable:
    return table.insert()


@cache
def _update_by_id(table: Table) -> Update:
    return table.update().where(table.c.id == bindparam("row_id"))


@cache
def _upsert(dialect: str, table: Table, on_conflict: OnConflict) -> Executable:
    return on_conflict(sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table))


def skip_existing(insert: Insert) -> Executable:
    """An `upsert` rule that leaves existing rows alone, and returns the keys of the new ones."""
    return insert.on_conflict_do_nothing().returning(*insert.table.primary_key)


def replace_existing(insert: Insert) -> Executable:
    """An `upsert` rule that overwrites the row with the same primary key."""
    return insert.on_conflict_do_update(index_elements=insert.table.primary_key, set_=dict(insert.excluded))


def values_of(row: Struct) -> dict[str, Any]:
    return {name: getattr(row, name) for name in row.__struct_fields__}


def matching(table: Table, **values: object) -> list[ColumnElement[bool]]:
    """Conditions for the filters that were given; `None` is no filter."""
    return [table.c[name] == value for name, value in values.items() if value is not None]
