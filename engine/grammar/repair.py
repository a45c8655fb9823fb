"""Finds what the compiler refuses in a grammar, by trials, since its errors name no place in a schema."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from saltgate.engine.grammar import trial
from saltgate.engine.grammar.parts import Part
from saltgate.engine.grammar.reasons import TOO_LARGE, reason_for
from saltgate.engine.grammar.schemas import Gaps
from saltgate.engine.grammar.source import Grammar
from saltgate.engine.text.cases import COMPOSING, Path

MOST_SECONDS = 6  # of processor time, after which a request's trials look no further

_LEAST_SECONDS = 0.002  # that a trial counts for, with its round trip
_TOO_SLOW = f"is nested too deeply, or takes more than {trial.CPU_SECONDS} seconds to compile"
_STRUCTURE = COMPOSING | {"type", "not", "const", "enum", "prefixItems", "items", "additionalItems"}
_STRUCTURE |= {"required", "properties", "additionalProperties"}


class Verdict(NamedTuple):
    """A trial's `error` is empty if there was none, and `None` if the compiler crashed or ran out of time."""

    error: str | None
    seconds: float


class Repair:
    """One request's search. `compile_` tries a source out, and `in_thread` is where schemas are rewritten."""

    def __init__(
        self,
        compile_: Callable[[str], Awaitable[Verdict]],
        in_thread: Callable[[Callable[[], Part]], Awaitable[Part]],
    ) -> None:
        self._compile, self._in_thread = compile_, in_thread
        self._seconds = 0.0

    async def first_of(self, grammars: Sequence[Grammar]) -> Grammar:
        """The first that compiles once it is repaired, or else one that has a `flaw`."""
        for grammar in grammars:
            if grammar.flaw or not grammar.parts or (error := await self._error_in(grammar)) == "":
                return grammar
            repaired = await self._repaired(grammar, error)
            if repaired.flaw or (repaired != grammar and await self._error_in(repaired) == ""):
                return repaired
        largest = max(grammar.parts, key=lambda part: sum(map(len, part.lines)))
        return Grammar.of(replace(largest, fallback=None).given_up(f"{TOO_LARGE} together with the rest"))

    @property
    def _has_time(self) -> bool:
        return self._seconds < MOST_SECONDS

    async def _repaired(self, grammar: Grammar, error: str | None) -> Grammar:
        parts = list(grammar.parts)
        for index, part in enumerate(parts):
            if not self._has_time:
                break
            if len(parts) > 1:
                error = await self._error_in(Grammar.of(part))
            if error != "":
                parts[index] = await self._without_causes(part, error)
            if parts[index].flaw:
                break
        return replace(grammar, parts=parts)

    async def _without_causes(self, part: Part, error: str | None) -> Part:
        """The part without each keyword that the compiler refuses, or given up if none is at fault."""
        refused: dict[Path, str] = {}
        while error != "" and not part.flaw:
            if error is None:
                return part.given_up(_TOO_SLOW)
            found = {} if reason_for(error) == TOO_LARGE else await self._first_refused(part, refused, error)
            if not found:
                return part.given_up(part.reason_for(error))
            refused |= found
            part = await self._rewrite(part, refused)
            error = await self._error_in(Grammar.of(part))
        return part

    async def _first_refused(self, part: Part, refused: Gaps, error: str) -> Gaps:
        """The first keyword with which the part fails, by bisection. Nothing if the time runs out."""
        # The structure comes first, since a branch that allows anything would hide a fault in another.
        keywords = sorted(
            (one for one in part.keywords if one not in refused), key=lambda one: one[-1] not in _STRUCTURE
        )
        good, bad = 0, len(keywords)
        while bad - good > 1 and self._has_time:
            middle = (good + bad) // 2
            fewer = await self._rewrite(part, {**refused, **dict.fromkeys(keywords[middle:], "")})
            if (found := await self._error_in(Grammar.of(fewer))) == "":
                good = middle
            else:
                bad, error = middle, found or ""
        return {keywords[bad - 1]: reason_for(error)} if keywords and self._has_time else {}

    async def _rewrite(self, part: Part, omitted: Gaps) -> Part:
        def timed() -> Part:
            assert part.without
            began = time.thread_time()
            rewritten = part.without(omitted)
            self._seconds += time.thread_time() - began
            return rewritten

        return await self._in_thread(timed)

    async def _error_in(self, grammar: Grammar) -> str | None:
        verdict = await self._compile(grammar.source)
        self._seconds += max(verdict.seconds, _LEAST_SECONDS)
        return verdict.error
