"""One statement, its commit and the wait for `durability`, in one round trip through libpq's pipeline."""

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.waiting import Ready, Wait

from saltgate.billing.core.store.durability import WRITE_TO_THE_LOG

_SETTINGS = {
    "synchronous_commit": "off",
    "plan_cache_mode": "force_generic_plan",  # planning takes several times as long as running
    "enable_seqscan": "off",  # a plan is kept, and may have been made while a table was small
    "enable_bitmapscan": "off",
    "jit": "off",
}
_SET_LOCALLY = "SELECT " + ", ".join(f"set_config('{name}', '{to}', true)" for name, to in _SETTINGS.items())

_Command = tuple[str, Sequence[bytes]]


class Pipeline:
    """It has the connection to itself, and prepares statements if that does. After an error, close it."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self._pgconn = connection.pgconn
        self._transformer = Transformer(connection)
        self._prepared: dict[str, bytes] = {}

    async def commit(self, statement: str, parameters: Sequence[bytes]) -> list[Any]:
        """The statement's rows, once it is durable. A broken constraint gives none."""
        before, after = [("BEGIN", ()), (_SET_LOCALLY, ())], [("COMMIT", ()), (WRITE_TO_THE_LOG, ())]
        try:
            *_, result, _, _ = await self._run(*before, (statement, parameters), *after)
        except psycopg.IntegrityError:
            await self._run(("ROLLBACK", ()))
            return []
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)

    async def _run(self, *commands: _Command) -> list[PGresult]:
        pgconn = self._pgconn
        pgconn.enter_pipeline_mode()
        if self._connection.prepare_threshold is None:
            for statement, parameters in commands:
                pgconn.send_query_params(statement.encode(), parameters)
        else:
            # All are prepared first, since the server skips whatever follows an error.
            names = [self._prepared.get(statement) or self._prepare(statement) for statement, _ in commands]
            for name, (_, parameters) in zip(names, commands, strict=True):
                pgconn.send_query_prepared(name, parameters)
        pgconn.pipeline_sync()
        return await self._connection.wait(self._results())

    def _prepare(self, statement: str) -> bytes:
        name = self._prepared[statement] = b"saltgate_%d" % len(self._prepared)
        self._pgconn.send_prepare(name, statement.encode())
        return name

    def _results(self) -> PQGen[list[PGresult]]:
        pgconn, broken_constraint = self._pgconn, None
        while pgconn.flush():
            if (yield Wait.RW) & Ready.R:
                pgconn.consume_input()
        results: list[PGresult] = []
        while True:
            while pgconn.is_busy():
                if (yield Wait.R):
                    pgconn.consume_input()
            if (result := pgconn.get_result()) is None:  # between two commands
                continue
            if (status := result.status) == ExecStatus.PIPELINE_SYNC:
                break
            if status == ExecStatus.FATAL_ERROR:
                if not isinstance(error := error_from_result(result), psycopg.IntegrityError):
                    raise error
                broken_constraint = error
            results.append(result)
        pgconn.exit_pipeline_mode()
        if broken_constraint:
            raise broken_constraint
        return results
