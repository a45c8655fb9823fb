import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

import asyncpg
from sqlalchemy import URL, ColumnElement, Connection, Table, event, exc, make_url, select, tuple_
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from billing.clock import Clock, system_clock
from billing.errors import StoreError
from billing.store.columns import add_amounts
from billing.store.direct import DirectConnection
from billing.store.transaction import SYSTEM_ACTOR, Row, Transaction

_DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgresql": "postgresql+asyncpg",
    "postgres": "postgresql+asyncpg",
}
_OUTAGES = (
    exc.DBAPIError,
    exc.TimeoutError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
)
_CONNECT_SECONDS = 10
# A host that dies in a transaction would keep its tenants' rows locked until TCP gives up, hours later.
_END_ABANDONED_TRANSACTIONS = "SET idle_in_transaction_session_timeout = '20s'"


class Database:
    """SQLite or PostgreSQL. Whoever opens a transaction owns it: services never commit.

    With `statement_seconds`, a PostgreSQL statement that takes longer counts as an outage.
    """

    def __init__(
        self, url: str, clock: Clock = system_clock, *, statement_seconds: float | None = None
    ) -> None:
        self.clock = clock
        self._url = _parse_url(url)
        self._direct: DirectConnection | None = None
        if self._url.get_backend_name() == "sqlite":
            self._reader = self._snapshot = _open_sqlite(self._url)
            self._writer = self._reader.execution_options(writes=True)
        else:
            # asyncpg reads the URL itself, so that libpq's options, such as sslmode, keep their meaning.
            dsn = self._url.set(drivername="postgresql").render_as_string(hide_password=False)
            arguments = {"dsn": dsn, "timeout": _CONNECT_SECONDS, "command_timeout": statement_seconds}
            self._direct = DirectConnection(arguments)
            self._reader = self._writer = _open_postgresql(arguments)
            self._snapshot = self._reader.execution_options(isolation_level="REPEATABLE READ")

    def __str__(self) -> str:
        return self._url.set(drivername=self._url.get_backend_name(), query={}).render_as_string()

    def read(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction(self._reader)

    def snapshot(self) -> AbstractAsyncContextManager[Transaction]:
        """For reading: every query sees the database as the first one did."""
        return self._transaction(self._snapshot)

    def write(self, actor: str = SYSTEM_ACTOR) -> AbstractAsyncContextManager[Transaction]:
        """`actor` is who the audit log names."""
        return self._transaction(self._writer, actor)

    @asynccontextmanager
    async def write_in_turns(self) -> AsyncIterator[Transaction]:
        """For one of many in a row. It then rests for as long as it took, since others may have waited."""
        began = time.monotonic()
        async with self.write() as tx:
            yield tx
        await asyncio.sleep(time.monotonic() - began)

    async def batches(
        self, table: Table, struct: type[Row], *where: ColumnElement[bool], size: int
    ) -> AsyncIterator[list[Row]]:
        """In order of the primary key, which `struct` includes. No transaction stays open between them."""
        key = list(table.primary_key)
        first = select(*table.c[struct.__struct_fields__]).where(*where).order_by(*key).limit(size)
        query = first
        while True:
            async with self.read() as tx:
                batch = [struct(**row) for row in (await tx.connection.execute(query)).mappings()]
            if not batch:
                return
            yield batch
            query = first.where(tuple_(*key) > tuple(getattr(batch[-1], column.name) for column in key))

    @property
    def is_postgresql(self) -> bool:
        return self._direct is not None

    @property
    def file(self) -> Path | None:
        """SQLite's."""
        return None if self.is_postgresql else Path(self._url.database or "")

    async def commit_statement(self, statement: str, *parameters: object) -> list[Any]:
        """Run and commit a PostgreSQL statement in one round trip. A broken constraint gives no rows."""
        assert self._direct
        try:
            return await self._direct.fetch(statement, *parameters)
        except asyncpg.IntegrityConstraintViolationError:
            return []
        except _OUTAGES as error:
            raise self._unusable(error) from error

    async def close(self) -> None:
        if self._direct:
            self._direct.close()
        await self._reader.dispose()

    @asynccontextmanager
    async def _transaction(
        self, engine: AsyncEngine, actor: str = SYSTEM_ACTOR
    ) -> AsyncIterator[Transaction]:
        try:
            async with engine.begin() as connection:
                yield Transaction(connection, self.clock(), actor)
        except exc.IntegrityError:
            raise  # a fault in our code, which trying again will not mend
        except _OUTAGES as error:
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> StoreError:
        cause = getattr(error, "orig", error)
        return StoreError(f"cannot use the database at {self}: {str(cause) or type(cause).__name__}")


def _parse_url(text: str) -> URL:
    try:
        url = make_url(text)
        url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    except (exc.ArgumentError, KeyError, ValueError):
        raise StoreError(
            "the database URL must look like postgresql://user:password@host/name or sqlite:///file"
        ) from None
    if "@" in (url.host or ""):  # part of the password would be shown as the host
        raise StoreError("write an @ in the database's password as %40")
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise StoreError("an SQLite URL must name a file, as in sqlite:///saltgate.db")
    return url


def _open_postgresql(arguments: dict[str, Any]) -> AsyncEngine:
    engine = create_async_engine("postgresql+asyncpg://", connect_args=arguments, hide_parameters=True)

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        if arguments["command_timeout"]:
            connection.run_async(lambda driver: driver.execute(_END_ABANDONED_TRANSACTIONS))

    @event.listens_for(engine.sync_engine, "checkout")
    def replace_if_closed(connection: Any, _record: object, _proxy: object) -> None:
        if connection.driver_connection.is_closed():  # known without the round trips of a ping
            raise exc.DisconnectionError

    return engine


def _open_sqlite(url: URL) -> AsyncEngine:
    engine = create_async_engine(url, connect_args={"timeout": _CONNECT_SECONDS}, hide_parameters=True)

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # we begin transactions, not the driver
        connection.create_function("add_amounts", 2, add_amounts, deterministic=True)
        connection.run_async(_use_write_ahead_log)
        cursor = connection.cursor()
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            cursor.execute(f"PRAGMA {pragma}")
        cursor.close()

    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection: Connection) -> None:
        # A writer takes the lock at once: one that has read first cannot wait for it, only fail.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
        )

    return engine


async def _use_write_ahead_log(driver: Any) -> None:
    """If several open a new file together, SQLite fails all but one here and does not let them wait."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            await driver.execute_fetchall("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.01)
