"""Tries a request's schemas out before it is admitted, in processes that it is safe to lose."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from contextlib import suppress

from saltgate.engine.grammar import trial
from saltgate.engine.grammar.repair import Repair, Verdict
from saltgate.engine.grammar.source import Grammar
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness import requester

_PROCESSES = 4
_IDLE_PROCESSES = 2
_PATIENCE_SECONDS = 30  # the process limits its own CPU time; this is for one that gets none


class GrammarTrials:
    """Runs each trial in a turn of its tenant's, so that slow schemas hold up no other tenant."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._places = asyncio.Semaphore(_PROCESSES)

    async def choose(self, grammars: Sequence[Grammar]) -> Grammar | None:
        """The first that compiles, less what the compiler refuses. Raises `ApiError` if that is strict."""
        if not grammars:
            return None
        grammar = await Repair(self._try, requester.current().in_thread).first_of(grammars)
        if part := grammar.flawed:
            code, what = (
                ("invalid_json_schema", "The schema in ") if part.is_schema else ("invalid_value", "")
            )
            raise ApiError(
                400, code, f"{what}'{part.param}' cannot be enforced: {part.flaw}.", param=part.param
            )
        return grammar

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _try(self, source: str) -> Verdict:
        async with requester.current().turn("long"), self._places:
            return await self._in_a_process(source)

    async def _in_a_process(self, source: str) -> Verdict:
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
        return Verdict(*json.loads(answer)) if answer else Verdict(None, trial.CPU_SECONDS)


async def _start() -> Process:
    command = sys.executable, "-P", trial.__file__  # -P keeps the script's folder off the import path
    return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
