"""The rules for arguments that are written as tags, one for each parameter."""

import json
from collections.abc import Iterable
from typing import Any

from saltgate.engine.grammar.notation import json_of, literal, name_in, regex
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.schemas import Rewritten, SchemaRewriter
from saltgate.engine.text.budget import Budget, OverBudgetError
from saltgate.engine.text.cases import COMPOSING, Case, CaseFinder, Path
from saltgate.engine.text.chat import Json
from saltgate.engine.text.layout import END_ARGUMENTS, END_KEY, END_VALUE, KEY, escaped
from saltgate.engine.text.parameters import WORDS, Parameter, Parameters

_END_VALUE, _END = literal(END_VALUE), literal(END_ARGUMENTS)
_NOT_A_STRING = {"type": ["array", "object", "number", "boolean", "null"]}
# No later line begins with the end tag. With `~`, this would exhaust the lexer beside a long `maxLength`.
_TAG = END_VALUE.removeprefix("\n")
_LINE = "|".join(rf"{escaped(_TAG[:n])}(?:[^{escaped(_TAG[n])}\n].*)?" for n in range(len(_TAG)))
_TEXT = rf".*(?:\n(?:{_LINE}))*"
# The lexer never goes back, so a value and its end are one terminal.
SHARED_RULES = [
    r"NAME: /[^>\n]+/",
    f"TEXT: {regex(_TEXT)}",
    f"VALUE: TEXT {_END_VALUE}",
    f"ANY_KEY: {literal(KEY)} NAME {literal(END_KEY)}",
    f"any_tags: (ANY_KEY VALUE)* {_END}",
    f"container: ({json_of(_NOT_A_STRING)} | {literal('None')}) {_END_VALUE}",
]

_ONLY_IN_JSON = "enum", "const", "minProperties", "maxProperties"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_SCALARS = {"integer": _INTEGER, "number": _NUMBER} | {name: "|".join(words) for name, words in WORDS.items()}
_LOOKS_LIKE = _SCALARS | {"integer": _NUMBER, "array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}
# Each parameter has its own copy of all that it refers to.
_MOST_GROWTH, _LEAST_ROOM = 32, 16_000
_STEPS_FOR_A_VALUE, _STEPS_FOR_A_CHARACTER = 1024, 4


def loose_rules(rule: str, parameters: Parameters) -> list[str]:
    """Rules for any keys and values, with JSON for lists and objects. Empty if `any_tags` says the same."""
    are_containers = {key: parameters.of(key).is_container for key in parameters.names}
    usual = parameters.unlisted.is_container
    keys = [key for key, is_container in are_containers.items() if is_container != usual and _fits(key)]
    if not keys:
        return [f"{rule}: (ANY_KEY container)* {_END}"] if usual else []
    terminal, (value, other_value) = rule.upper(), ("VALUE", "container") if usual else ("container", "VALUE")
    return [
        f"{rule}: ({terminal} {value} | {terminal}_OTHER {other_value})* {_END}",
        f"{terminal}: {' | '.join(map(_key, keys))}",
        f"{terminal}_OTHER: ANY_KEY & ~{terminal}",
    ]


class EnforcedTags:
    """The `lines` that hold tagged arguments to a rewritten schema, from `rule` on, and the `gaps` in them.

    Values are written so that the reader, which goes by the `parameters`, takes them for valid ones.
    Raises `OverBudgetError`.
    """

    def __init__(
        self, rule: str, source: SchemaRewriter, parameters: Parameters, translator: Translator
    ) -> None:
        self.lines = [""]
        self.gaps: dict[Path, str] = {}
        self._rule, self._definitions = rule, source.definitions
        self._parameters, self._translator = parameters, translator
        self._finder = CaseFinder(lambda reference: source.definitions[name_in(reference)])
        rewritten = len(json.dumps([source.schema, source.definitions]))  # a pattern may have grown
        self._room = Budget(_LEAST_ROOM + _MOST_GROWTH * source.size + 4 * rewritten)
        self._steps = Budget(_STEPS_FOR_A_VALUE + _STEPS_FOR_A_CHARACTER * source.size)
        self._known_keys = parameters.names
        options = [one for case in self._cases(source.schema) if (one := self._arguments(case)) is not None]
        self.lines[0] = f"{rule}: ({' | '.join(options) or json_of(False)}) {_END}"

    def _cases(self, schema: Any) -> list[Case]:
        return self._finder.cases(schema, Budget(_STEPS_FOR_A_VALUE, within=self._steps))

    def _arguments(self, case: Case) -> str | None:
        """The tags for one case of the whole schema, or `None` if a required one can have no value."""
        keys: dict[str, str] = {}
        for node in _in_order(case):
            keys |= {key: keys.get(key, "?") for key in node.get("properties", ())}
            keys |= dict.fromkeys(node.get("required", ()), "")
            self._note_gaps(node)
        self._room.spend(len(keys) + len(self._known_keys))
        pieces = []
        for key, mark in keys.items():
            schemas = [one for node in case.nodes for one in self._schemas_for(key, node)]
            if _fits(key) and (value := self._value(schemas, self._parameters.of(key))):
                pieces.append(f"({_key(key)} {value}){mark}")
            elif _fits(key) and not mark:
                return None
        # The reader may know a key from another case, and would give its value that type.
        others = self._unlisted(case, [_key(key) for key in {*keys, *self._known_keys} if _fits(key)])
        return " ".join([*pieces, f"({' | '.join(others)})*"] if others else pieces) or '""'

    def _note_gaps(self, node: Json) -> None:
        if isinstance(node, Rewritten):
            for keyword in node.keys() & _ONLY_IN_JSON:
                self.gaps[*node.path, keyword] = "can only be inside a property, for this model"
            if not all(map(_fits, node.get("required", ()))):
                self.gaps[*node.path, "required"] = "has a name with a '>' that ends a tag"

    def _schemas_for(self, key: str, node: Json) -> list[Any]:
        patterned = node.get("patternProperties", {}).items()
        self._steps.spend(1 + len(patterned))
        schemas = [one for pattern, one in patterned if self._translator.matches(pattern, key)]
        schemas += [node["properties"][key]] if key in node.get("properties", ()) else []
        return schemas or [node.get("additionalProperties", True)]

    def _unlisted(self, case: Case, listed: list[str]) -> list[str]:
        """A tag for the keys that match each pattern and no other, and one for those that match none."""
        patterns = {one: _matching(one) for node in case.nodes for one in node.get("patternProperties", ())}
        tags = []
        for pattern in (*patterns, None):
            schemas = [
                node.get("patternProperties", {}).get(pattern, node.get("additionalProperties", True))
                for node in case.nodes
            ]
            if value := self._value(schemas, self._parameters.unlisted):
                keys = {one: f"{literal(KEY)} {text} {literal(END_KEY)}" for one, text in patterns.items()}
                wanted = [keys.pop(pattern)] if pattern else []
                terminal = _all_but(["ANY_KEY", *wanted], [*sorted(listed), *keys.values()])
                tags.append(f"{self._define(self._rule.upper(), terminal)} {value}")
        return tags

    def _value(self, schemas: list[Any], read_as: Parameter) -> str | None:
        """The rule for a value and its end, or `None` if no value follows all the `schemas`."""
        self._steps.spend(len(schemas))
        schema = {"allOf": [one for one in schemas if one is not True]}
        try:
            cases = self._cases(schema)
        except OverBudgetError:
            if "string" in read_as.types and not read_as.is_quoted:
                raise
            return self._in_json(schema, ())
        types = frozenset[str]().union(*(case.types for case in cases))
        if not types & read_as.types:
            return None
        whole = {name for case in cases for name in case.types & read_as.types if case.takes_all(name)}
        if read_as.is_quoted or "string" not in types & read_as.types:
            readable = {} if types <= read_as.types else {"type": sorted(read_as.types)}
            return self._in_json(schema | readable, whole)
        # Text that looks like another of the reader's types is read as that, which must then be valid.
        misread = [regex(_LOOKS_LIKE[name]) for name in sorted(read_as.types - whole - {"string"})]
        if "string" in whole and not misread:
            return "VALUE"
        choices = [regex(_SCALARS[name]) for name in sorted(whole & _SCALARS.keys())]
        for case in cases:
            if "string" in case.types:
                choices.append(_all_but([*_strings(case), "TEXT"], misread))
                self._room.spend(len(choices[-1]) // 2)  # before the next, as they may share a long `enum`
        return self._define(self._rule.upper(), f"({' | '.join(choices)}) {_END_VALUE}")

    def _in_json(self, schema: Json, whole: Iterable[str]) -> str:
        in_python = sorted(word for name in whole for word in WORDS.get(name, ()) if word.istitle())
        choices = [json_of(schema, self._definitions), *map(literal, in_python)]
        return self._define(self._rule, f"({' | '.join(choices)}) {_END_VALUE}")

    def _define(self, prefix: str, body: str) -> str:
        self._room.spend(len(body))
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name


def _in_order(case: Case) -> list[Json]:
    """As in JSON, a schema that names others before its own properties has theirs first."""
    first = [node for node in case.nodes if next(iter(node), None) not in COMPOSING]
    return first + [node for node in reversed(case.nodes) if next(iter(node), None) in COMPOSING]


def _strings(case: Case) -> list[str]:
    """Terminals that a valid string matches, each in full."""
    terminals = []
    for node in case.nodes:
        if "const" in node:
            terminals.append(literal(node["const"]))
        if "enum" in node:
            terminals.append(f"({' | '.join(literal(one) for one in node['enum'] if isinstance(one, str))})")
        if "minLength" in node or "maxLength" in node:
            terminals.append(regex(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})"))
        if "pattern" in node:
            terminals.append(_matching(node["pattern"]))
    return terminals


def _matching(pattern: str) -> str:
    """A terminal for a rewritten pattern, which has an anchor at each end and no other."""
    return regex(pattern[1:-1])


def _all_but(terminals: list[str], excluded: list[str]) -> str:
    return " & ".join([*terminals, f"~({' | '.join(excluded)})"] if excluded else terminals)


def _key(key: str) -> str:
    return literal(f"{KEY}{key}{END_KEY}")


def _fits(key: str) -> bool:
    return END_KEY not in key
