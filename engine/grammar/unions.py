"""Tells the branches of a union apart. A grammar has only `anyOf`, which is `oneOf` if no value fits two."""

from collections.abc import Iterable
from itertools import combinations, product
from typing import Any

from saltgate.engine.text.budget import Budget
from saltgate.engine.text.cases import Case, CaseFinder, Value, named
from saltgate.engine.text.chat import Json

_DEEPEST = 8


class Union:
    """The branches under one `keyword` of a schema. Raises `OverBudgetError`."""

    def __init__(self, schema: Json, keyword: str, finder: CaseFinder, budget: Budget) -> None:
        self._finder, self._budget = finder, budget
        self._schema = schema
        beside = {word: schema[word] for word in ("type", "required") if word in schema}
        self._branches = [finder.cases({"allOf": [beside, one]}, budget) for one in schema[keyword]]
        self.tag = self._find_tag()

    def is_exclusive(self) -> bool:
        """Whether no value fits two branches, so long as objects have the `tag`."""
        told = {"object"} if self.tag is not None else set()
        branches = [
            [Case(case.nodes, case.types - told) for case in cases if case.types - told]
            for cases in self._branches
        ]
        return self._differ_in_values(branches) or all(
            self._are_apart(first, second, 0) for first, second in combinations(filter(None, branches), 2)
        )

    def _find_tag(self) -> str | None:
        """A key that every object lists, with values that no other branch has."""
        objects = [
            found for cases in self._branches if (found := [one for one in cases if "object" in one.types])
        ]
        if len(objects) < 2:
            return None
        first = objects[0][0]
        keys = [key for node in first.nodes for key in named(node, "properties")]
        self._budget.spend(len(keys))
        declared, required = named(self._schema, "discriminator").get("propertyName"), self._required(first)
        for key in sorted(keys, key=lambda key: (key != declared, key not in required)):
            if all(self._lists(case, key) for cases in objects for case in cases) and self._differ_in_values(
                [one for case in cases for one in self._property(case, key)] for cases in objects
            ):
                return key
        return None

    def _lists(self, case: Case, key: str) -> bool:
        self._budget.spend(len(case.nodes))
        return any(key in named(node, "properties") for node in case.nodes) and bool(
            self._property(case, key)
        )

    def _differ_in_values(self, branches: Iterable[list[Case]]) -> bool:
        owners: dict[Value, int] = {}
        for number, cases in enumerate(branches):
            for case in cases:
                values = self._finder.values(case, self._budget)
                if values is None or any(owners.setdefault(one, number) != number for one in values):
                    return False
        return True

    def _are_apart(self, first: list[Case], second: list[Case], depth: int) -> bool:
        for one, other in product(first, second):
            self._budget.spend()
            if not (shared := one.types & other.types) or self._differ_in_values([[one], [other]]):
                continue
            keys = (
                self._required(one) | self._required(other)
                if shared == {"object"} and depth < _DEEPEST
                else ()
            )
            if not any(
                self._are_apart(self._property(one, key), self._property(other, key), depth + 1)
                for key in keys
            ):
                return False
        return True

    def _property(self, case: Case, key: str) -> list[Case]:
        schemas: list[Any] = []
        for node in case.nodes:
            if key in (listed := named(node, "properties")):
                schemas.append(listed[key])
            elif "additionalProperties" in node and "patternProperties" not in node:
                schemas.append(node["additionalProperties"])
        return self._finder.cases({"allOf": schemas}, self._budget)

    def _required(self, case: Case) -> dict[str, None]:
        lists = [names for node in case.nodes if isinstance(names := node.get("required"), list)]
        self._budget.spend(sum(map(len, lists)))
        return {name: None for names in lists for name in names if isinstance(name, str)}
