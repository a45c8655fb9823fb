"""A cursor for aiosqlite that needs its connection's thread once for most statements.

aiosqlite's own goes there to open, to execute, to fetch and to close, and each switch of threads costs more
than a simple statement does.
"""

import sqlite3
from collections.abc import Callable
from typing import Any, Self

import aiosqlite

_READ_AHEAD = 32  # rows, which is all that most results have


class Cursor:
    """What SQLAlchemy uses of one. The methods that are not coroutines run in the connection's thread."""

    def __init__(self, connection: aiosqlite.Connection) -> None:
        self.description: Any = None
        self.rowcount = -1
        self.lastrowid: int | None = None
        self.arraysize = 1
        self._connection: Any = connection  # it has no public way to run a function in its thread
        self._cursor: sqlite3.Cursor | None = None
        self._rows: list[Any] = []  # read, and not yet fetched
        self._is_finished = True

    async def __aenter__(self) -> Self:
        return self

    async def execute(self, statement: str, parameters: Any = ()) -> None:
        await self._run(lambda cursor: cursor.execute(statement, parameters))

    async def executemany(self, statement: str, parameters: Any) -> None:
        await self._run(lambda cursor: cursor.executemany(statement, parameters))

    async def fetchone(self) -> Any:
        return next(iter(await self.fetchmany(1)), None)

    async def fetchmany(self, size: int | None = None) -> list[Any]:
        size = size or self.arraysize
        if len(self._rows) < size and not self._is_finished:
            await self._connection._execute(self._read, size - len(self._rows))
        rows, self._rows = self._rows[:size], self._rows[size:]
        return rows

    async def fetchall(self) -> list[Any]:
        if not self._is_finished:
            await self._connection._execute(self._read, None)
        rows, self._rows = self._rows, []
        return rows

    async def close(self) -> None:
        """An unfinished statement would keep its lock. That of a cancelled task may still be running."""
        if not self._is_finished:
            await self._connection._execute(self._finish)

    async def _run(self, execute: Callable[[sqlite3.Cursor], object]) -> None:
        await self.close()
        self._rows, self._is_finished = [], False
        await self._connection._execute(self._start, execute)

    def _start(self, execute: Callable[[sqlite3.Cursor], object]) -> None:
        self._cursor = cursor = self._connection._conn.cursor()
        execute(cursor)
        self.description, self.lastrowid = cursor.description, cursor.lastrowid
        self._read(_READ_AHEAD)

    def _read(self, size: int | None) -> None:
        assert self._cursor
        self._rows += (rows := self._cursor.fetchall() if size is None else self._cursor.fetchmany(size))
        self.rowcount = self._cursor.rowcount
        if size is None or len(rows) < size:
            self._finish()

    def _finish(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor, self._is_finished = None, True
