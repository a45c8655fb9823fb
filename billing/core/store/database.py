import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Table, exc, select, tuple_
from sqlalchemy.ext.asyncio import AsyncEngine

from saltgate.billing.core.clock import Clock, system_clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.durability import COMMIT_THEN_WAIT
from saltgate.billing.core.store.sqlite import BUSY_SECONDS, open_sqlite, sqlite_url
from saltgate.billing.core.store.transaction import SYSTEM_ACTOR, Row, Transaction

if TYPE_CHECKING:
    from saltgate.billing.core.store.postgresql import Postgresql

_OUTAGES = (exc.DBAPIError, exc.TimeoutError, OSError)


class Database:
    """SQLite or PostgreSQL. Whoever opens a transaction owns it: services never commit.

    `statement_seconds` is for a server's use of PostgreSQL: a longer statement then counts as an outage, as
    does a host that takes no writes.
    """

    def __init__(
        self, url: str, clock: Clock = system_clock, *, statement_seconds: float | None = None
    ) -> None:
        self.clock = clock
        self.file: Path | None = None  # SQLite's
        self._postgresql: Postgresql | None = None
        self._sqlite_writers = asyncio.Lock()
        if url.startswith("sqlite"):
            parsed = sqlite_url(url)
            self.file = Path(parsed.database or "")
            self._name = parsed.set(drivername="sqlite", query={}).render_as_string()
            self._reader = self._snapshot = self._poller = open_sqlite(parsed)
            self._writer = self._reader.execution_options(writes=True)
        else:
            from saltgate.billing.core.store import postgresql  # libpq would take memory beside SQLite too

            self._postgresql = postgresql.Postgresql(url, statement_seconds)
            self._name = str(self._postgresql.url)
            self._reader = self._writer = self._postgresql.engine
            self._snapshot = self._reader.execution_options(isolation_level="REPEATABLE READ")
            self._poller = self._reader.execution_options(isolation_level="AUTOCOMMIT")

    def __str__(self) -> str:
        return self._name

    def read(self) -> AbstractAsyncContextManager[Transaction]:
        return self._transaction(self._reader)

    def poll(self) -> AbstractAsyncContextManager[Transaction]:
        """A `read` that takes no lock, for frequent jobs. PostgreSQL is spared three round trips of four."""
        return self._transaction(self._poller)

    def snapshot(self) -> AbstractAsyncContextManager[Transaction]:
        """A read transaction in which every query sees the database as the first one did."""
        return self._transaction(self._snapshot)

    def write(self, actor: str = SYSTEM_ACTOR) -> AbstractAsyncContextManager[Transaction]:
        """A write transaction, which commits on exit. `actor` is who the audit log names."""
        return self._transaction(self._writer, actor) if self._postgresql else self._write_in_order(actor)

    @asynccontextmanager
    async def contended_write(self) -> AsyncIterator[Transaction]:
        """A `write` that frees its locks before it waits to be durable, along with all that it has read."""
        async with self.write() as tx:
            yield tx
            if self._postgresql:
                await tx.connection.exec_driver_sql(COMMIT_THEN_WAIT)

    async def batches(
        self, table: Table, struct: type[Row], *where: ColumnElement[bool], size: int
    ) -> AsyncIterator[list[Row]]:
        """Read rows in order of the primary key, which `struct` includes, with a transaction a batch."""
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
        return self._postgresql is not None

    async def commit_statement(self, statement: str, *parameters: bytes) -> list[Any]:
        """A `contended_write` of one PostgreSQL statement, in one round trip and outside SQLAlchemy.

        `parameters` are the text of its `$1`, `$2` and so on. A broken constraint gives no rows.
        """
        assert self._postgresql
        try:
            return await self._postgresql.commit_statement(statement, parameters)
        except _OUTAGES as error:
            raise self._unusable(error) from error

    async def close(self) -> None:
        if self._postgresql:
            await self._postgresql.close_direct_connection()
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

    @asynccontextmanager
    async def _write_in_order(self, actor: str) -> AsyncIterator[Transaction]:
        """Queue this process's writers, since SQLite's poll for its lock and a busy one starves the rest."""
        try:
            async with asyncio.timeout(BUSY_SECONDS):
                await self._sqlite_writers.acquire()
        except TimeoutError:
            raise StoreError(f"cannot use the database at {self}: database is locked") from None
        try:
            async with self._transaction(self._writer, actor) as tx:
                yield tx
        finally:
            self._sqlite_writers.release()

    def _unusable(self, error: Exception) -> StoreError:
        cause = getattr(error, "orig", error)
        message = re.split(r"\n(?:DETAIL|CONTEXT|LINE \d+):", str(cause))[0]  # the rest may quote rows
        text = " ".join(message.split())
        return StoreError(f"cannot use the database at {self}: {text or type(cause).__name__}")
