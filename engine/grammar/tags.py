"""The rules for arguments that are written as tags, one for each parameter."""

import json

from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.schemas import ANY_NAME, SchemaRewriter
from saltgate.engine.text.chat import Json
from saltgate.engine.text.layout import END_ARGUMENTS, END_KEY, END_VALUE, KEY, escaped
from saltgate.engine.text.parameters import (
    COMPOSING,
    CONDITIONAL,
    OBJECT_KEYWORDS,
    WORDS,
    Parameter,
    Parameters,
    takes_all,
)
from saltgate.engine.text.strings import patterns_of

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
    f"container: ({json_of(_NOT_A_STRING, exact=True)} | {literal('None')}) {_END_VALUE}",
]

_FOLLOWED = {"properties", "required", "additionalProperties"}
_ENFORCED_IN_JSON = COMPOSING | {"enum", "const", "patternProperties", "minProperties", "maxProperties"}
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"}
# Each parameter has its own copy of all that it refers to.
_MOST_GROWTH, _LEAST_ROOM = 32, 16_000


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
    """The `lines` that hold tagged arguments to a schema, from `rule` on. `problem` is why they cannot."""

    def __init__(self, rule: str, schema: Json, *, exact: bool) -> None:
        self.lines = [""]
        self._rule, self._root, self._exact = rule, schema, exact
        self._parameters = Parameters(schema)
        self._rewriter = SchemaRewriter()
        self._room = _LEAST_ROOM + _MOST_GROWTH * len(json.dumps(schema))
        self.problem = self._problem_with_keys() or self._write()

    def _problem_with_keys(self) -> str | None:
        schema = self._parameters.schema
        refused = _ENFORCED_IN_JSON | ((OBJECT_KEYWORDS | CONDITIONAL) - _FOLLOWED if self._exact else set())
        idle = {"propertyNames"} if schema.get("propertyNames") in ANY_NAME else set()
        if found := sorted(schema.keys() & refused - idle):
            return (
                f"this model writes each argument apart, so '{found[0]}' can only be used inside a property"
            )
        required = schema.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            return "'required' must be a list of names" if self._exact else None
        if not all(map(_fits, [*self._parameters.listed, *required])):
            return "this model cannot write a property whose name has '>' before a line break"
        return None

    def _write(self) -> str | None:
        parameters, pieces = self._parameters, []
        required = parameters.schema.get("required")
        names = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        keys = dict.fromkeys(parameters.listed, "?") | dict.fromkeys(names, "")
        for key, mark in keys.items():
            if (parameter := parameters.of(key)).schema is not False or not mark:
                pieces.append(f"({_key(key)} {self._value(parameter)}){mark}")
            if self._room < 0:
                return "its properties refer to too much; write fewer of them, or smaller definitions"
        if parameters.unlisted.schema is not False:
            others = f"ANY_KEY & ~({' | '.join(map(_key, keys))})" if keys else "ANY_KEY"
            pieces.append(f"({self._define(self._rule.upper(), others)} {self._value(parameters.unlisted)})*")
        self.lines[0] = f"{self._rule}: {' '.join([*pieces, _END])}"
        return self._rewriter.problem if self._exact else None

    def _value(self, parameter: Parameter) -> str:
        cases = parameter.cases or []
        whole = sorted({case["type"] for case in cases if takes_all(case)})
        words = [word for name in whole for word in WORDS.get(name, ())]
        if parameter.is_quoted or "string" not in parameter.types:
            schema = parameter.schema if isinstance(parameter.schema, dict) else {"allOf": [parameter.schema]}
            value = json_of(self._rewriter.rewrite_part(schema, self._root), exact=self._exact)
            choices = [value, *(literal(word) for word in words if word.istitle())]
            return self._define(self._rule, f"({' | '.join(choices)}) {_END_VALUE}")
        if "string" in whole:
            return "VALUE"
        choices = [*map(literal, words), *(regex(_NUMBERS[name]) for name in whole if name in _NUMBERS)]
        for case in cases:
            if case["type"] == "string":
                choices.append(" & ".join([*map(regex, patterns_of(case)), "TEXT"]))
        return self._define(self._rule.upper(), f"({' | '.join(choices)}) {_END_VALUE}")

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        self._room -= len(body)
        return name


def _key(key: str) -> str:
    return literal(f"{KEY}{key}{END_KEY}")


def _fits(key: str) -> bool:
    return END_KEY not in key
