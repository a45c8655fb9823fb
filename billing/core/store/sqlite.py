import asyncio
import sqlite3
import time
from functools import partial
from typing import Any

from sqlalchemy import URL, Connection, event, exc, make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.columns import add_amounts, sum_amounts
from saltgate.billing.core.store.sqlite_cursor import Cursor

BUSY_SECONDS = 10


def sqlite_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise StoreError("an SQLite URL must look like sqlite:///file") from None
    if url.database in (None, "", ":memory:"):
        raise StoreError("an SQLite URL must name a file, as in sqlite:///saltgate.db")
    return url.set(drivername="sqlite+aiosqlite")


def open_sqlite(url: URL) -> AsyncEngine:
    engine = create_async_engine(url, connect_args={"timeout": BUSY_SECONDS}, hide_parameters=True)

    @event.listens_for(engine.sync_engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.driver_connection.cursor = partial(Cursor, connection.driver_connection)
        connection.isolation_level = None  # we begin transactions, not the driver
        connection.create_function("add_amounts", 2, add_amounts, deterministic=True)
        connection.create_function("sum_amounts", 1, sum_amounts, deterministic=True)
        connection.run_async(_use_write_ahead_log)
        cursor = connection.cursor()
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            cursor.execute(f"PRAGMA {pragma}")
        cursor.close()

    @event.listens_for(engine.sync_engine, "begin")
    def begin(connection: Connection) -> None:
        # A writer takes the lock at once: one that has read first cannot wait for it, only fail.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


async def _use_write_ahead_log(driver: Any) -> None:
    """Turn on WAL, with retries: if several open a new file together, SQLite fails all but one at once."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            await driver.execute_fetchall("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.01)
