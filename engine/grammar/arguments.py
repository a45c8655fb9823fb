"""What the rules for each notation of arguments have in common, and those for JSON."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from saltgate.engine.grammar.notation import json_of, name_in
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.schemas import Gaps, SchemaRewriter
from saltgate.engine.text.budget import Budget
from saltgate.engine.text.cases import Case, CaseFinder

# A value has its own copy of all that it refers to.
_MOST_GROWTH, _LEAST_ROOM = 32, 16_000
_STEPS_FOR_A_VALUE, _STEPS_FOR_A_CHARACTER = 1024, 4


class Enforced(NamedTuple):
    lines: list[str]
    gaps: Gaps


class ArgumentRules(Protocol):
    """The rules for one tool's arguments. Their lines may use those that are `shared` by all tools."""

    @property
    def shared(self) -> Sequence[str]: ...

    def loose(self, rule: str) -> tuple[str, list[str]]:
        """The rule for any arguments that can be read as JSON, with its lines if it is a new `rule`."""

    def enforced(self, rule: str, source: SchemaRewriter, translator: Translator) -> Enforced:
        """The lines that define `rule` as arguments that follow a schema. Raises `OverBudgetError`."""


class JsonRules:
    shared = ()

    def loose(self, rule: str) -> tuple[str, list[str]]:
        return "object", []

    def enforced(self, rule: str, source: SchemaRewriter, translator: Translator) -> Enforced:
        return Enforced([f"{rule}: {json_of(source.schema, source.definitions)}"], {})


class RuleWriter:
    """Writes the `lines` for a rewritten schema, with bounds on their size and on the work."""

    def __init__(self, rule: str, source: SchemaRewriter) -> None:
        self.lines = [""]  # the first is for the rule itself
        self._rule, self._definitions = rule, source.definitions
        self._finder = CaseFinder(lambda reference: source.definitions[name_in(reference)])
        rewritten = len(json.dumps([source.schema, source.definitions]))  # a pattern may have grown
        self._room = Budget(_LEAST_ROOM + _MOST_GROWTH * source.size + 4 * rewritten)
        self._steps = Budget(_STEPS_FOR_A_VALUE + _STEPS_FOR_A_CHARACTER * source.size)

    def _cases(self, schema: object) -> list[Case]:
        return self._finder.cases(schema, Budget(_STEPS_FOR_A_VALUE, within=self._steps))

    def _define(self, prefix: str, body: str) -> str:
        self._room.spend(len(body))
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name
