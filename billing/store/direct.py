import asyncio
from typing import Any

import asyncpg


class DirectConnection:
    """A PostgreSQL connection without SQLAlchemy, for statements that are a transaction by themselves."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._connection: asyncpg.Connection | None = None
        self._lock = asyncio.Lock()

    async def fetch(self, statement: str, *parameters: object) -> list[Any]:
        async with self._lock:
            if self._connection is None or self._connection.is_closed():
                self._connection = await asyncpg.connect(**self._arguments)
            try:
                return list(await self._connection.fetch(statement, *parameters))
            except BaseException:
                self.close()  # who knows what state it is in
                raise

    def close(self) -> None:
        if self._connection:
            self._connection.terminate()
