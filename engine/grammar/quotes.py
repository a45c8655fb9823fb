"""The rules for arguments in Gemma 4's notation, which has bare keys and a marker for quotes."""

import re
from collections import deque
from typing import Any

from saltgate.engine.grammar.arguments import Enforced, RuleWriter
from saltgate.engine.grammar.bare_text import all_but, text_before, valid_strings
from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.schemas import SchemaRewriter
from saltgate.engine.text.cases import COMPOSING, KEYWORDS_OF, Case
from saltgate.engine.text.notations import QuoteNotation
from saltgate.engine.text.parameters import CONTAINERS
from saltgate.engine.text.quoted_arguments import BARE_KEY

_SCALARS = frozenset({"integer", "number", "boolean", "null"})
_OF_SCALARS = KEYWORDS_OF["number"] | {"enum", "const"}
_ONLY_IN_JSON = {
    "array": {"enum", "const", "prefixItems"},
    "object": {"enum", "const", "patternProperties", "minProperties", "maxProperties"},
}


class QuoteRules:
    def __init__(self, notation: QuoteNotation) -> None:
        self._quote = literal(notation.quote)
        # The lexer never goes back, so a string and its quotes are one terminal.
        self.shared = [
            f"TEXT: {text_before(notation.quote)}",
            f"STRING: {self._quote} TEXT {self._quote}",
            f'KEY: {regex(BARE_KEY)} ":"',
            f'any_value: STRING | any_object | any_list | "None" | {json_of({"type": sorted(_SCALARS)})}',
            'any_pair: (KEY | STRING ":") any_value',
            'any_object: "{" (any_pair ("," any_pair)*)? "}"',
            'any_list: "[" (any_value ("," any_value)*)? "]"',
        ]

    def loose(self, rule: str) -> tuple[str, list[str]]:
        return "any_object", []

    def enforced(self, rule: str, source: SchemaRewriter, translator: Translator) -> Enforced:
        return Enforced(_QuotedValues(rule, source, self._quote).lines, {})


class _QuotedValues(RuleWriter):
    """Has a rule for each set of schemas that a value must follow, so references may loop.

    A list or an object with a keyword that these rules cannot hold it to is written as JSON.
    """

    def __init__(self, rule: str, source: SchemaRewriter, quote: str) -> None:
        super().__init__(rule, source)
        self._quote = quote
        self._names: dict[frozenset[int], str | None] = {frozenset(): "any_value"}
        self._due: deque[tuple[int, list[Case]]] = deque()
        self.lines[0] = f"{rule}: {self._value([source.schema]) or json_of(False)}"
        while self._due:
            line, cases = self._due.popleft()
            body = " | ".join(one for case in cases for one in self._options(case)) or json_of(False)
            self.lines[line] += body

    def _value(self, schemas: list[Any]) -> str | None:
        """The rule for a value that follows all the `schemas`, or `None` if there can be none."""
        self._steps.spend(len(schemas))
        distinct = {id(one): one for one in schemas if one is not True}
        if (key := frozenset(distinct)) not in self._names:
            self._names[key] = None
            if cases := self._cases({"allOf": [*distinct.values()]}):
                self._due.append((len(self.lines), cases))
                self._names[key] = self._define(self._rule, "")
        return self._names[key]

    def _options(self, case: Case) -> list[str]:
        options: list[str | None] = []
        if "string" in case.types:
            options.append(self._string(case))
        if scalars := case.types & _SCALARS:
            own = [{word: node[word] for word in node if word in _OF_SCALARS} for node in case.nodes]
            options.append(self._json(own, scalars))
        if "null" in case.types and not any(node.keys() & {"enum", "const"} for node in case.nodes):
            options.append(literal("None"))
        options += [self._container(case, name) for name in sorted(case.types & CONTAINERS)]
        return [one for one in options if one]

    def _string(self, case: Case) -> str:
        if not (valid := valid_strings(case)):
            return "STRING"
        return self._define(self._rule.upper(), f"{self._quote} ({' & '.join(valid)} & TEXT) {self._quote}")

    def _container(self, case: Case, name: str) -> str | None:
        keys = {
            key for node in case.nodes for word in ("properties", "required") for key in node.get(word, ())
        }
        self._room.spend(len(keys) * len(case.nodes))
        has_odd_keys = name == "object" and not all(re.fullmatch(BARE_KEY, key) for key in keys)
        if has_odd_keys or any(node.keys() & _ONLY_IN_JSON[name] for node in case.nodes):
            own = [{word: node[word] for word in node if word not in COMPOSING} for node in case.nodes]
            return self._json(own, frozenset({name}))
        return self._list(case) if name == "array" else self._object(case, keys)

    def _json(self, schemas: list[Any], types: frozenset[str]) -> str:
        schema = {"allOf": [{"type": sorted(types)}, *filter(None, schemas)]}
        return self._define(self._rule, json_of(schema, self._definitions))

    def _list(self, case: Case) -> str | None:
        item = self._value([node.get("items", True) for node in case.nodes])
        least = max(node.get("minItems", 0) for node in case.nodes)
        most = min((node["maxItems"] for node in case.nodes if "maxItems" in node), default=None)
        if not item or most == 0:
            return None if least else '"[" "]"'
        if most is not None and most < least:
            return None
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){counts}'
        return self._define(self._rule, f'"[" ({item} {more}){"" if least else "?"} "]"')

    def _object(self, case: Case, keys: set[str]) -> str | None:
        """Listed keys come first, in alphabetical order as the template shows them."""
        required = {key for node in case.nodes for key in node.get("required", ())}
        others = [node.get("additionalProperties", True) for node in case.nodes]
        # From the last key back: all the pairs from here on, if one came before them and if none did.
        later = first = '""'
        if value := self._value(others):
            unlisted = all_but(["KEY"], [literal(f"{key}:") for key in sorted(keys)])
            pair = f"{self._define(self._rule.upper(), unlisted)} {value}"
            later = self._define(self._rule, f'("," {pair})*')
            first = self._define(self._rule, f"({pair} {later})?")
        for key in sorted(keys, key=lambda key: (key.lower(), key), reverse=True):
            listings = zip(case.nodes, others, strict=True)
            if value := self._value([node.get("properties", {}).get(key, other) for node, other in listings]):
                pairs = f"{literal(f'{key}:')} {value} {later}"
                first = self._define(self._rule, pairs if key in required else f"{pairs} | {first}")
                later = self._define(
                    self._rule, f'"," {pairs}' if key in required else f'"," {pairs} | {later}'
                )
            elif key in required:
                return None
        return f'"{{" {first} "}}"'
