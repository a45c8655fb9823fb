"""Connections to PostgreSQL, straight or through a pooler, that find the primary again after a failover.

A pooler may give each transaction another session, so nothing here leaves state in one that is not ours.
"""

import asyncio
import select
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.abc import RV, PQGen
from psycopg.errors import AdminShutdown, CrashShutdown, Diagnostic, ReadOnlySqlTransaction
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, event, exc
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from saltgate.billing.core.store.pipeline import Pipeline
from saltgate.billing.core.store.postgresql_url import PostgresqlUrl

# Poolers keep these two for each client. psycopg reads times only in ISO form.
_FORMATS = "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'"
_SESSION = "SELECT pg_backend_pid(), current_setting('transaction_read_only')::boolean"
# A host that dies in a transaction would keep its tenants' rows locked until TCP gives up, hours later.
_END_IF_ABANDONED = "SET LOCAL idle_in_transaction_session_timeout = '20s'"
_IDLE_SECONDS = 10  # after which a pooled connection is closed


class _Connection(psycopg.AsyncConnection[Any]):
    statement_seconds: float | None = None
    _has_unreplicated_commit = False

    async def wait(self, gen: PQGen[RV], *arguments: Any, **options: Any) -> RV:
        """Enforce the statement deadline on our side, since a frozen server would not keep its own."""
        try:
            async with asyncio.timeout(self.statement_seconds):
                result = await super().wait(gen, *arguments, **options)
        except TimeoutError:
            await self.close()
            raise psycopg.OperationalError(f"no answer within {self.statement_seconds:g} s") from None
        if self._has_unreplicated_commit:
            await self.close()
            raise psycopg.OperationalError("the wait for a synchronous standby was cancelled")
        return result

    def take_notice(self, notice: Diagnostic) -> None:
        """A commit whose wait for the standby is cancelled succeeds, and only a warning tells."""
        if notice.source_function == "SyncRepWaitForLSN":
            self._has_unreplicated_commit = True

    @property
    def is_unusable(self) -> bool:
        """Tell without a round trip: all that a server sends to an idle connection is why it closes it."""
        if self.pgconn.transaction_status != TransactionStatus.IDLE:  # closed, or left in a transaction
            return True
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class Postgresql:
    """A pool of connections. With `statement_seconds`, as in a server, it refuses a read-only host."""

    def __init__(self, url: str, statement_seconds: float | None) -> None:
        self.url = PostgresqlUrl(url)
        self._statement_seconds = statement_seconds
        self.engine = self._open_engine()
        self._direct: _Connection | None = None
        self._pipeline: Pipeline
        self._using_direct = asyncio.Lock()

    async def commit_statement(self, statement: str, parameters: Sequence[bytes]) -> list[Any]:
        async with self._using_direct:
            try:
                if self._direct is None or self._direct.is_unusable:
                    await self.close_direct_connection()
                    self._direct = await self._connect(autocommit=True)
                    self._pipeline = Pipeline(self._direct)
                return await self._pipeline.commit(statement, parameters)
            except psycopg.Error as error:
                await self.close_direct_connection()  # it may lead to a former primary
                raise exc.DBAPIError(None, None, error) from error

    async def close_direct_connection(self) -> None:
        if self._direct:
            await self._direct.close()

    async def _connect(self, *, autocommit: bool = False) -> _Connection:
        options: dict[str, Any] = self.url.options
        connection = await _Connection.connect(autocommit=True, prepare_threshold=None, **options)
        try:
            connection.statement_seconds = self._statement_seconds
            connection.add_notice_handler(connection.take_notice)
            [(process_id, is_read_only)] = await (
                await connection.execute(f"{_SESSION}; {_FORMATS}")
            ).fetchall()
            # Asked of the session, because what a pooler announces may date from before a failover.
            if is_read_only and self._statement_seconds:
                raise psycopg.OperationalError("it takes no writes, as a standby or a former primary would")
            # A pooler announces a process id of its own making, and could not find our prepared statements.
            if process_id == connection.info.backend_pid:
                connection.prepare_threshold = 1
            await connection.set_autocommit(autocommit)
        except BaseException:
            await connection.close()
            raise
        return connection

    def _open_engine(self) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=self._connect,
            hide_parameters=True,
            use_native_hstore=False,
            pool_reset_on_return=None,  # each use ends its transaction, and a lost one is replaced below
            pool_use_lifo=True,  # so that those which are not needed stay idle
        )
        idle_since: dict[_Connection, float] = {}  # oldest first

        @event.listens_for(engine.sync_engine, "checkin")
        def close_the_idle(connection: Any, _record: object) -> None:
            now = time.monotonic()
            while idle_since and now - idle_since[oldest := next(iter(idle_since))] >= _IDLE_SECONDS:
                del idle_since[oldest]
                oldest.pgconn.finish()
            if connection:
                idle_since[connection.driver_connection] = now

        @event.listens_for(engine.sync_engine, "checkout")
        def replace_if_unusable(connection: Any, _record: object, _proxy: object) -> None:
            idle_since.pop(connection.driver_connection, None)
            if connection.driver_connection.is_unusable:
                raise exc.DisconnectionError

        @event.listens_for(engine.sync_engine, "begin")
        def begin(connection: Connection) -> None:
            is_a_transaction = connection.get_execution_options().get("isolation_level") != "AUTOCOMMIT"
            if self._statement_seconds and is_a_transaction:
                connection.exec_driver_sql(_END_IF_ABANDONED)

        @event.listens_for(engine.sync_engine, "handle_error")
        def renew_the_pool(context: ExceptionContext) -> None:
            context.is_disconnect |= _ends_the_session(context.original_exception)

        return engine


def _ends_the_session(error: BaseException) -> bool:
    """Whether the host is a former primary or is shutting down, or libpq itself has failed."""
    is_libpqs = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
    return is_libpqs or isinstance(error, ReadOnlySqlTransaction | AdminShutdown | CrashShutdown)
