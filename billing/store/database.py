from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import asyncpg
from sqlalchemy import URL, Connection, event, exc, make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from billing.clock import Clock, system_clock
from billing.errors import StoreError
from billing.store.transaction import Transaction

STALL_SECONDS = 5.0
"""A worker stops admitting requests when a read or a write has not gone through for this long."""

_DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgresql": "postgresql+asyncpg",
    "postgres": "postgresql+asyncpg",
}
_OUTAGES = (exc.DBAPIError, exc.TimeoutError, asyncpg.PostgresError, asyncpg.InterfaceError, OSError)
_CONNECT_SECONDS = 10


class Database:
    """SQLite or PostgreSQL. Whoever opens a transaction owns it: services never commit."""

    def __init__(self, url: str, clock: Clock = system_clock) -> None:
        self.clock = clock
        self._url = _parse_url(url)
        self._engine = (
            _open_sqlite(self._url)
            if self._url.get_backend_name() == "sqlite"
            else _open_postgresql(self._url)
        )

    def __str__(self) -> str:
        return self._url.set(drivername=self._url.get_backend_name(), query={}).render_as_string()

    def read(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction(writes=False)

    def write(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction(writes=True)

    async def close(self) -> None:
        await self._engine.dispose()

    @asynccontextmanager
    async def _transaction(self, *, writes: bool) -> AsyncIterator[Transaction]:
        try:
            async with self._engine.connect() as connection:
                await connection.execution_options(writes=writes)
                async with connection.begin():
                    yield Transaction(connection, self.clock())
        except exc.IntegrityError:
            raise  # a fault in our code, which trying again will not mend
        except _OUTAGES as error:
            cause = getattr(error, "orig", error)
            raise StoreError(
                f"cannot use the database at {self}: {str(cause) or type(cause).__name__}"
            ) from error


def _parse_url(text: str) -> URL:
    try:
        url = make_url(text)
        url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    except (exc.ArgumentError, KeyError, ValueError):
        raise StoreError(
            "the database URL must look like postgresql://user:password@host/name or sqlite:///file"
        ) from None
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise StoreError("an SQLite URL must name a file, as in sqlite:///saltgate.db")
    return url


def _open_postgresql(url: URL) -> AsyncEngine:
    # asyncpg reads the URL itself, so that libpq's options, such as sslmode, mean what they do elsewhere.
    dsn = url.set(drivername="postgresql").render_as_string(hide_password=False)
    return create_async_engine(
        f"{url.drivername}://", connect_args={"dsn": dsn, "timeout": _CONNECT_SECONDS}, pool_pre_ping=True
    )


def _open_sqlite(url: URL) -> AsyncEngine:
    engine = create_async_engine(url, connect_args={"timeout": _CONNECT_SECONDS})

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # we begin transactions, not the driver
        cursor = connection.cursor()
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            cursor.execute(f"PRAGMA {pragma}")
        cursor.close()

    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection: Connection) -> None:
        # A writer takes the lock at once: one that has read first cannot wait for it, only fail.
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options()["writes"] else "BEGIN"
        )

    return engine
