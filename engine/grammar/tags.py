"""The rules for arguments that are written as tags, one for each parameter."""

from collections.abc import Iterable
from typing import Any

from saltgate.engine.grammar.arguments import Enforced, RuleWriter
from saltgate.engine.grammar.bare_text import all_but, matching, text_before, valid_strings
from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.schemas import Rewritten, SchemaRewriter
from saltgate.engine.text.budget import OverBudgetError
from saltgate.engine.text.cases import COMPOSING, Case, Path
from saltgate.engine.text.chat import Json
from saltgate.engine.text.notations import TagNotation
from saltgate.engine.text.parameters import WORDS, Parameter, Parameters
from saltgate.engine.text.patterns import escaped

_NOT_A_STRING = {"type": ["array", "object", "number", "boolean", "null"]}
_ONLY_IN_JSON = "enum", "const", "minProperties", "maxProperties"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_SCALARS = {"integer": _INTEGER, "number": _NUMBER} | {name: "|".join(words) for name, words in WORDS.items()}
_LOOKS_LIKE = _SCALARS | {"integer": _NUMBER, "array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}


class TagRules:
    """The rules for a tool with these `parameters`, by which the reader goes too."""

    def __init__(self, tags: TagNotation, parameters: Parameters) -> None:
        self.tags, self.parameters = tags, parameters
        self.end_value, self.end = literal(tags.end_value), literal(tags.end)

    @property
    def shared(self) -> list[str]:
        """The lexer never goes back, so a value and its end are one terminal."""
        tags = self.tags
        return [
            rf"NAME: /[^{escaped(tags.end_key[0])}\n]+/",
            f"TEXT: {text_before(tags.end_value)}",
            f"VALUE: TEXT {self.end_value}",
            f"ANY_KEY: {literal(tags.key)} NAME {literal(tags.end_key)}",
            f"any_tags: (ANY_KEY VALUE)* {self.end}",
            f"container: ({json_of(_NOT_A_STRING)} | {literal('None')}) {self.end_value}",
        ]

    def loose(self, rule: str) -> tuple[str, list[str]]:
        """Any keys and values, with JSON for lists and objects."""
        are_containers = {key: self.parameters.of(key).is_container for key in self.parameters.names}
        usual = self.parameters.unlisted.is_container
        keys = [
            key for key, is_container in are_containers.items() if is_container != usual and self.fits(key)
        ]
        if not keys:
            return (rule, [f"{rule}: (ANY_KEY container)* {self.end}"]) if usual else ("any_tags", [])
        terminal, (value, other_value) = (
            rule.upper(),
            ("VALUE", "container") if usual else ("container", "VALUE"),
        )
        return rule, [
            f"{rule}: ({terminal} {value} | {terminal}_OTHER {other_value})* {self.end}",
            f"{terminal}: {' | '.join(map(self.key, keys))}",
            f"{terminal}_OTHER: ANY_KEY & ~{terminal}",
        ]

    def enforced(self, rule: str, source: SchemaRewriter, translator: Translator) -> Enforced:
        written = _EnforcedTags(rule, source, self, translator)
        return Enforced(written.lines, written.gaps)

    def key(self, key: str) -> str:
        return literal(f"{self.tags.key}{key}{self.tags.end_key}")

    def fits(self, key: str) -> bool:
        return self.tags.end_key not in key


class _EnforcedTags(RuleWriter):
    """Values are written so that the reader takes them for valid ones. `gaps` are what is not enforced."""

    def __init__(self, rule: str, source: SchemaRewriter, rules: TagRules, translator: Translator) -> None:
        super().__init__(rule, source)
        self.gaps: dict[Path, str] = {}
        self._rules, self._parameters, self._translator = rules, rules.parameters, translator
        self._known_keys = rules.parameters.names
        options = [one for case in self._cases(source.schema) if (one := self._arguments(case)) is not None]
        self.lines[0] = f"{rule}: ({' | '.join(options) or json_of(False)}) {rules.end}"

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
            if self._rules.fits(key) and (value := self._value(schemas, self._parameters.of(key))):
                pieces.append(f"({self._rules.key(key)} {value}){mark}")
            elif self._rules.fits(key) and not mark:
                return None
        # The reader may know a key from another case, and would give its value that type.
        others = self._unlisted(
            case, [self._rules.key(key) for key in {*keys, *self._known_keys} if self._rules.fits(key)]
        )
        return " ".join([*pieces, f"({' | '.join(others)})*"] if others else pieces) or '""'

    def _note_gaps(self, node: Json) -> None:
        if isinstance(node, Rewritten):
            for keyword in node.keys() & _ONLY_IN_JSON:
                self.gaps[*node.path, keyword] = "can only be inside a property, for this model"
            if not all(map(self._rules.fits, node.get("required", ()))):
                self.gaps[*node.path, "required"] = "has a name with a '>' that ends a tag"

    def _schemas_for(self, key: str, node: Json) -> list[Any]:
        patterned = node.get("patternProperties", {}).items()
        self._steps.spend(1 + len(patterned))
        schemas = [one for pattern, one in patterned if self._translator.matches(pattern, key)]
        schemas += [node["properties"][key]] if key in node.get("properties", ()) else []
        return schemas or [node.get("additionalProperties", True)]

    def _unlisted(self, case: Case, listed: list[str]) -> list[str]:
        """A tag for the keys that match each pattern and no other, and one for those that match none."""
        patterns = {one: matching(one) for node in case.nodes for one in node.get("patternProperties", ())}
        opening, closing = literal(self._rules.tags.key), literal(self._rules.tags.end_key)
        tags = []
        for pattern in (*patterns, None):
            schemas = [
                node.get("patternProperties", {}).get(pattern, node.get("additionalProperties", True))
                for node in case.nodes
            ]
            if value := self._value(schemas, self._parameters.unlisted):
                keys = {one: f"{opening} {text} {closing}" for one, text in patterns.items()}
                wanted = [keys.pop(pattern)] if pattern else []
                terminal = all_but(["ANY_KEY", *wanted], [*sorted(listed), *keys.values()])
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
                choices.append(all_but([*valid_strings(case), "TEXT"], misread))
                self._room.spend(len(choices[-1]) // 2)  # before the next, as they may share a long `enum`
        return self._define(self._rule.upper(), f"({' | '.join(choices)}) {self._rules.end_value}")

    def _in_json(self, schema: Json, whole: Iterable[str]) -> str:
        in_python = sorted(word for name in whole for word in WORDS.get(name, ()) if word.istitle())
        choices = [json_of(schema, self._definitions), *map(literal, in_python)]
        return self._define(self._rule, f"({' | '.join(choices)}) {self._rules.end_value}")


def _in_order(case: Case) -> list[Json]:
    """As in JSON, a schema that names others before its own properties has theirs first."""
    first = [node for node in case.nodes if next(iter(node), None) not in COMPOSING]
    return first + [node for node in reversed(case.nodes) if next(iter(node), None) in COMPOSING]
