"""The grammar for a reply, in llguidance's dialect of Lark."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from saltgate.engine.grammar import tags
from saltgate.engine.grammar.constraints import part_for
from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.parts import Part, SchemaSource
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.ignored import Ignored
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Chat, Json, Tool
from saltgate.engine.text.layout import END_THINK, THINK, ReplyLayout, Spellings, pattern_of
from saltgate.engine.text.parameters import Parameters

MOST_IGNORED = 32

_ANY_OBJECT: Json = {"type": "object"}
_PLAIN_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$defs",
    "definitions",
    "$schema",
}
_SHARED_RULES = [
    "ANY: /(?s:.*)/",
    r"SPACE: /[ \t\r\n]*/",
    r"BREAK: /\n{1,2}/",
    f"object: {json_of(_ANY_OBJECT)}",
    f"value: {json_of(True)}",
    *tags.SHARED_RULES,
]


@dataclass(frozen=True)
class Grammar:
    """The `parts` that come from the caller, and our own `rules` around them."""

    parts: Sequence[Part]
    rules: Sequence[str]

    @classmethod
    def of(cls, part: Part) -> "Grammar":
        return cls([part], [f"start: {part.rule}"])

    @property
    def source(self) -> str:
        """The first part's lines keep their numbers, so an error in a caller's grammar has the right one."""
        return "\n".join([*(line for part in self.parts for line in part.lines), *_SHARED_RULES, *self.rules])

    @property
    def flawed(self) -> Part | None:
        """The first strict part that is known to be unenforceable."""
        return next((part for part in self.parts if part.flaw), None)

    @property
    def flaw(self) -> str:
        return part.flaw if (part := self.flawed) else ""

    @property
    def ignored(self) -> tuple[Ignored, ...]:
        """What is not enforced. Past `MOST_IGNORED`, one last entry counts the rest."""
        found: list[Ignored] = []
        for part in self.parts:
            found += part.ignored(MOST_IGNORED - len(found))
        if more := sum(len(part.gaps) for part in self.parts) - len(found):
            last = next(part for part in reversed(self.parts) if part.gaps)
            found.append(
                Ignored(last.param, f"Up to here, {more:,} more parts of schemas were not enforced.")
            )
        return tuple(found)


def grammars_for(
    chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None = None
) -> list[Grammar]:
    """The grammars to try: none for a free reply, and a second that enforces only what is strict.

    Raises `InvalidRequestError` for a mistake in the `constraint`.
    """
    if not (chat.tools or chat.answer or constraint):
        return []
    first = _grammar(chat, layout, constraint)
    if not any(part.fallback for part in first.parts):
        return [first]
    reason = "is too large together with the request's others"
    return [
        first,
        replace(first, parts=[one.given_up(reason) if one.fallback else one for one in first.parts]),
    ]


def grammar_for_constraint(constraint: OutputConstraint) -> Grammar:
    """The grammar for the reply to a raw prompt. Raises `InvalidRequestError`."""
    return Grammar.of(part_for(constraint, Translator()))


def explained(grammar: Grammar, error: str) -> tuple[str, str]:
    """The field at fault and the cause: of a flaw, or else of the compiler's `error` in a lone constraint."""
    part = grammar.flawed or grammar.parts[0]
    return part.param, part.flaw or f"it {part.reason_for(error)}"


def _grammar(chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None) -> Grammar:
    calls, translator = layout.calls, Translator()
    parts: list[Part] = []
    if constraint:
        like_calls = f"SPACE {literal(calls.trigger)} ANY" if chat.callable_tools else ""
        parts.append(part_for(constraint, translator, unlike=like_calls))
    elif (answer := chat.answer) and answer.schema is not None:
        laxer = "object" if answer.schema.get("type") == "object" else "value"
        source = SchemaSource("answer", answer.param, answer.schema, None if answer.is_exact else laxer)
        parts.append(source.part(translator))
    rules, choices = [], []
    for index, tool in enumerate(chat.callable_tools):
        arguments = "any_tags" if calls.has_tags else "object"
        parameters = Parameters(tool.parameters) if calls.has_tags else None
        if parameters and (lines := tags.loose_rules(f"loose{index}", parameters)):
            parts.append(Part(arguments := f"loose{index}", tool.param, lines))
        if tool.strict or chat.tool_choice.mode == "required":
            fallback, arguments = None if tool.strict else arguments, f"arguments{index}"
            source = SchemaSource(arguments, tool.param, _arguments(tool), fallback, parameters)
            parts.append(source.part(translator))
        # Each head is one terminal: the lexer would pass over a part of one that free text can match too.
        choices.append(f"{regex(calls.head_pattern(tool.name))} {arguments}")
    if choices:
        more = f"({literal(calls.separator)} call)*" if calls.separator and chat.tool_choice.parallel else ""
        rules.append(f"call: ({' | '.join(choices)}) {_any_of(calls.tails)}")
        rules.append(f"calls: {_any_of(calls.openings)} call {more} {_any_of((calls.closing,))}")

    rules += _reply(chat, layout, constraint)
    # A lazy terminal wins wherever it matches, so what begins like a thought is one, as for the reader.
    rules += [f"think[lazy]: SPACE {literal(THINK)}", f"thought[lazy]: ANY {literal(END_THINK)}"]
    if layout.is_thinking:
        rules.append("start: thought BREAK? reply")
    else:
        rules.append("start: (think thought BREAK?)? reply" if layout.may_think else "start: reply")
    return Grammar(parts, rules)


def _reply(chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None) -> list[str]:
    """The rule for all that follows any reasoning."""
    calls, trigger = layout.calls, literal(layout.calls.trigger)
    only_calls = [f"{trigger}{'' if calls.needs_trigger else '?'} calls"] if chat.callable_tools else []
    if chat.tool_choice.mode == "required":
        return [f"reply: {only_calls[0]}"]
    if only_calls and constraint and constraint.kind == "grammar":  # it may spell the trigger too
        return [f"lead[lazy]: SPACE {trigger}", "reply: answer | lead calls"]
    if chat.answer or constraint:
        answer = "object" if chat.answer and chat.answer.schema is None else "answer"
        return [f"reply: {' | '.join([answer, *only_calls])}"]
    # Text may not begin like a call, even of a tool that does not exist.
    text = "ANY" if calls.needs_trigger else f"ANY & ~(SPACE {regex(calls.head_pattern())} ANY)"
    if not only_calls:
        return [f"REPLY: {text} & ~(ANY {trigger} ANY)", "reply: REPLY?"]
    return [
        f"REPLY: {text}",
        f"lead[lazy]: REPLY {trigger}",
        f"reply: REPLY? | lead calls{'' if calls.needs_trigger else ' | calls'}",
    ]


def _any_of(spellings: Spellings) -> str:
    return regex(pattern_of(spellings)) if any(spellings) else ""


def _arguments(tool: Tool) -> Json:
    """The schema of a tool's arguments. It takes only those that it lists, unless its schema says more."""
    schema = tool.parameters | _ANY_OBJECT
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema
