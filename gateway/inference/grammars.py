"""Tries a request's schemas out before it is admitted, in processes that it is safe to lose."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from contextlib import suppress

from saltgate.engine.grammar import trial
from saltgate.engine.grammar.source import Grammar, explained
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness import requester

_PROCESSES = 4
_IDLE_PROCESSES = 2
_MOST_TOOLS_GIVEN_UP = 3  # one by one; each takes a trial
_PATIENCE_SECONDS = 30  # the process limits its own CPU time; this is for one that gets none
_TOO_COMPLEX = f"it is nested too deeply, or takes more than {trial.CPU_SECONDS} seconds to compile"


class GrammarTrials:
    """Runs each trial in a turn of its tenant's, so that slow schemas hold up no other tenant."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._places = asyncio.Semaphore(_PROCESSES)

    async def choose(self, grammars: Sequence[Grammar]) -> Grammar | None:
        """The first that compiles. Raises `ApiError` if there are some, and none does."""
        for grammar in grammars:
            attempt: Grammar | None = grammar
            for _ in range(_MOST_TOOLS_GIVEN_UP + 1):
                if attempt is None:
                    break
                if not (error := await self._try(attempt)):
                    return attempt
                attempt = attempt.without_cause_of(error)
        if not grammars:
            return None
        param, cause = explained(grammar, error)
        message = f"The schema in '{param}' cannot be enforced: {cause}."
        raise ApiError(400, "invalid_json_schema", message, param=param)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _try(self, grammar: Grammar) -> str:
        if grammar.flaw or not grammar.schemas:
            return grammar.flaw
        async with requester.current().turn("long"), self._places:
            return await self._error_in(grammar.source)

    async def _error_in(self, source: str) -> str:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        assert process.stdin
        assert process.stdout
        answer = b""
        try:
            with suppress(TimeoutError):
                process.stdin.write(json.dumps(source).encode() + b"\n")
                answer = await asyncio.wait_for(process.stdout.readline(), _PATIENCE_SECONDS)
        finally:
            if answer and len(self._idle) < _IDLE_PROCESSES:
                self._idle.append(process)
            else:
                await _end(process)
        return str(json.loads(answer)) if answer else _TOO_COMPLEX


async def _start() -> Process:
    command = sys.executable, "-P", trial.__file__  # -P keeps the script's folder off the import path
    return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
