"""What a value between tags means. `12` is a number or a string, and only its tool's schema can say which.

The grammar and the reader both go by this, so that what the one lets through, the other reads as valid.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NoReturn

from saltgate.engine.text.budget import Budget, OverBudgetError
from saltgate.engine.text.cases import ALL_TYPES, Case, CaseFinder, named, pointed_at, type_of
from saltgate.engine.text.chat import Json

WORDS = {"null": ("null", "None"), "boolean": ("true", "false", "True", "False")}
"""How null and booleans may be spelled. Templates write them in Python's way, and so their models do."""
CONTAINERS = frozenset({"array", "object"})

_FROM_PYTHON = {"None": "null", "True": "true", "False": "false"}
_IN_A_NUMBER = re.compile(r"[-+.0-9eE]*")
# References can loop, or fan out without bound.
_STEPS_FOR_A_TOOL, _STEPS_FOR_A_VALUE = 1024, 256


@dataclass(frozen=True)
class Parameter:
    """One parameter of a tool. `types` has every type that its schema may allow.

    If it `is_quoted`, an enforced string is written as JSON, since bare text could not be held to the schema.
    """

    types: frozenset[str]
    is_quoted: bool

    @property
    def is_container(self) -> bool:
        """Whether it is a list or an object. Every grammar holds those to JSON, so they can be streamed."""
        return bool(self.types & CONTAINERS) and "string" not in self.types

    def may_be_json(self, start: str) -> bool:
        """Whether a value that begins so may yet be anything but the string that it spells."""
        openers = {"[": "array" in self.types, "{": "object" in self.types, '"': self.is_quoted}
        return (
            openers.get(start[:1], not start)
            or any(word.startswith(start) for name in self.types & WORDS.keys() for word in WORDS[name])
            or bool(self.types & {"integer", "number"} and _IN_A_NUMBER.fullmatch(start))
        )

    def as_json(self, text: str) -> str | None:
        """A value's text as JSON, or `None` if the value is the string that it spells."""
        written = _FROM_PYTHON.get(text, text)
        with suppress(ValueError, RecursionError):
            if self.may_be_json(text) and type_of(json.loads(written, parse_constant=_refuse)) in self.types:
                return written
        return None


class Parameters:
    """One tool's parameters. Its schema may be any JSON, since a tool that is not enforced is not checked."""

    def __init__(self, schema: Json) -> None:
        self._finder = CaseFinder(lambda reference: pointed_at(reference, schema)[0])
        cases = self._cases(schema, _STEPS_FOR_A_TOOL) or [Case((schema,), ALL_TYPES)]
        self._known: dict[str, Parameter] = {}
        counts = Counter(id(node) for case in cases for node in case.nodes)
        nodes = {id(node): node for case in cases for node in case.nodes}.values()
        self._in_all = [named(node, "properties") for node in nodes if counts[id(node)] >= len(cases)]
        self._in_some = [named(node, "properties") for node in nodes if counts[id(node)] < len(cases)]
        others = chain(
            (one for node in nodes if isinstance(one := node.get("additionalProperties"), dict)),
            *(named(node, "patternProperties").values() for node in nodes),
        )
        self.unlisted = self._parameter("anyOf", [*islice(others, _STEPS_FOR_A_VALUE)] or [True])

    def of(self, key: str) -> Parameter:
        """What the whole schema says of a key decides. Failing that, it may be as any case has it."""
        for keyword, listings in (("allOf", self._in_all), ("anyOf", self._in_some)):
            if key not in self._known and (schemas := [listed[key] for listed in listings if key in listed]):
                self._known[key] = self._parameter(keyword, schemas)
        return self._known.get(key, self.unlisted)

    @property
    def names(self) -> list[str]:
        """Every key that has a schema of its own."""
        return list(dict.fromkeys(chain(*self._in_all, *self._in_some)))

    def _parameter(self, keyword: str, schemas: list[Any]) -> Parameter:
        schema = schemas[0] if len(schemas) == 1 else {keyword: schemas}
        if (cases := self._cases(schema, _STEPS_FOR_A_VALUE + 4 * len(schemas))) is None:
            types = self._finder.own_types(schema)
            return Parameter(types, is_quoted="string" in types)
        kinds = {(name, case.takes_all(name)) for case in cases for name in case.types}
        types = frozenset(name for name, _ in kinds)
        # A string that looks like one of the others is read as that, so each such value must be valid.
        has_bounds = any(name != "string" and not takes_all for name, takes_all in kinds)
        needs_json = bool(types & CONTAINERS) and ("string", True) not in kinds
        return Parameter(types, is_quoted="string" in types and (has_bounds or needs_json))

    def _cases(self, schema: Any, steps: int) -> list[Case] | None:
        try:
            return self._finder.cases(schema, Budget(steps))
        except OverBudgetError:
            return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)  # Python would read NaN and Infinity, which are not JSON
