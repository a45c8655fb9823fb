"""The keys that `propertyNames` allows, which llguidance does not know."""

from collections.abc import Callable
from typing import Any

from saltgate.engine.grammar.formats import FORMATS
from saltgate.engine.grammar.keywords import UnenforceableError, is_count
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.text.budget import Budget
from saltgate.engine.text.cases import CONDITIONAL, Case, CaseFinder
from saltgate.engine.text.chat import Json


class KeyNames:
    """Keys that are listed, and those that match every pattern of some group.

    Raises `UnenforceableError`, and what a `Translator` does.
    """

    def __init__(self, schema: Any, finder: CaseFinder, translator: Translator, budget: Budget) -> None:
        self._listed: dict[str, None] = {}
        self._patterns: list[list[str]] = []
        self._translator = translator
        for case in finder.cases(schema, budget):
            if "string" not in case.types:
                continue
            patterns = _patterns_of(case)
            if (values := finder.values(case, budget)) is None:
                self._patterns.append(patterns)
            else:
                names = (name for _, name in values if isinstance(name, str))
                self._listed |= {name: None for name in names if self._matches(patterns, name)}

    def __contains__(self, name: str) -> bool:
        return name in self._listed or any(self._matches(one, name) for one in self._patterns)

    def apply_to(self, node: Json, shared: Callable[[Any], Any]) -> None:
        """Closes a rewritten object, with `properties` and `patternProperties` for the keys it may have.

        `shared` makes a schema short enough to repeat for each listed key.
        """
        if [] in self._patterns:
            return
        patterned, others = node.get("patternProperties", {}), node.get("additionalProperties", True)
        if patterned and others is not False:
            raise UnenforceableError("is not supported beside both patterns and other keys")
        if self._listed:
            patterned, others = {key: shared(one) for key, one in patterned.items()}, shared(others)
        listed = node.get("properties", {})
        properties = {key: key in self and one for key, one in listed.items()}
        for key in (*self._listed, *node.get("required", ())):
            found = (one for pattern, one in patterned.items() if self._matches([pattern], key))
            properties.setdefault(key, key in self and next(found, others))
        by_pattern = {self._expression(key): one for key, one in patterned.items() if self._patterns}
        if self._patterns and others is not False:
            if others is not True and any(key in self for key in listed):  # the pattern would take them in
                raise UnenforceableError("is not supported beside both listed keys and a schema for others")
            by_pattern[self._expression()] = others
        node.update(properties=properties, patternProperties=by_pattern, additionalProperties=False)

    def _expression(self, *also: str) -> str:
        options = (self._translator.intersection(*one, *also) for one in self._patterns)
        return f"^(?:{'|'.join(options)})$"

    def _matches(self, patterns: list[str], name: str) -> bool:
        return all(self._translator.matches(one, name) for one in patterns)


def _patterns_of(case: Case) -> list[str]:
    patterns = []
    for node in case.nodes:
        if unsupported := [word for word in (*sorted(CONDITIONAL), "oneOf") if word in node]:
            raise UnenforceableError(f"has '{unsupported[0]}', which is not supported there")
        least, most, pattern, name = (
            node.get(word) for word in ("minLength", "maxLength", "pattern", "format")
        )
        if not all(one is None or is_count(one) for one in (least, most)) or not isinstance(
            pattern or "", str
        ):
            raise UnenforceableError("is not a valid schema")
        if least or most is not None:
            patterns.append(f"^(?s:.{{{int(least or 0)},{'' if most is None else int(most)}}})$")
        patterns += [pattern] if pattern else []
        patterns += [f"^{FORMATS[name]}$"] if isinstance(name, str) and name in FORMATS else []
    return patterns
