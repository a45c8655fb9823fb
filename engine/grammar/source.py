"""The grammar for a reply, in llguidance's dialect of Lark."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from saltgate.engine.grammar import channels
from saltgate.engine.grammar.arguments import ArgumentRules, JsonRules
from saltgate.engine.grammar.constraints import part_for
from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.parts import Part, SchemaSource
from saltgate.engine.grammar.patterns.translator import Translator
from saltgate.engine.grammar.quotes import QuoteRules
from saltgate.engine.grammar.tags import TagRules
from saltgate.engine.ignored import Ignored
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Chat, Json, Tool
from saltgate.engine.text.formats import ReplyLayout
from saltgate.engine.text.notations import Notation, QuoteNotation, TagNotation
from saltgate.engine.text.parameters import Parameters
from saltgate.engine.text.patterns import Spellings, pattern_of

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
# Where one of two markers must come, llguidance would force their long common start as ordinary tokens.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_SHARED_RULES = [
    "ANY: /(?s:.*)/",
    r"SPACE: /[ \t\r\n]*/",
    r"BREAK: /\n{1,2}/",
    f"object: {json_of(_ANY_OBJECT)}",
    f"value: {json_of(True)}",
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
        ours = dict.fromkeys(
            [*_SHARED_RULES, *(one for part in self.parts for one in part.shared), *self.rules]
        )
        return "\n".join([*(line for part in self.parts for line in part.lines), *ours])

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
    could_think_again = layout.has_channels and layout.may_think and chat.budget_param
    if not (chat.tools or chat.answer or constraint or could_think_again):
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
        like_calls = f"SPACE {_any_of(calls.triggers)} ANY" if chat.callable_tools and calls.trigger else ""
        parts.append(part_for(constraint, translator, unlike=like_calls))
    elif (answer := chat.answer) and answer.schema is not None:
        laxer = "object" if answer.schema.get("type") == "object" else "value"
        source = SchemaSource("answer", answer.param, answer.schema, None if answer.is_exact else laxer)
        parts.append(source.part(translator))
    answer_rule = "answer" if parts else "object" if chat.answer else None
    rules, choices = list[str](), []
    head_pattern = channels.head_pattern if layout.has_channels else calls.head_pattern
    for index, tool in enumerate(chat.callable_tools):
        notation = _rules_for(calls.notation, tool)
        rules += notation.shared
        arguments, lines = notation.loose(f"loose{index}")
        if lines:
            parts.append(Part(arguments, tool.param, lines, shared=notation.shared))
        if tool.strict or chat.tool_choice.mode == "required":
            fallback, arguments = None if tool.strict else arguments, f"arguments{index}"
            source = SchemaSource(arguments, tool.param, _arguments(tool), fallback, notation)
            parts.append(source.part(translator))
        # Each head is one terminal: the lexer would pass over a part of one that free text can match too.
        choices.append(f"{regex(head_pattern(tool.name))} {arguments}")
    if choices:
        has_more = calls.separator is not None and chat.tool_choice.parallel
        more = f"({_any_of((calls.separator or '',))} call)*" if has_more else ""
        rules += [_NO_FORCING] if has_more and not calls.separator else []
        rules.append(f"call: ({' | '.join(choices)}) {_any_of(calls.tails)}")
        rules.append(f"calls: {_any_of(calls.openings)} call {more} {_any_of((calls.closing,))}")
    if layout.has_channels:
        return Grammar(parts, rules + channels.reply_rules(chat, layout, answer_rule))
    return Grammar(parts, rules + _reply(chat, layout, constraint, answer_rule) + _reasoning(chat, layout))


def _rules_for(notation: Notation, tool: Tool) -> ArgumentRules:
    match notation:
        case TagNotation():
            return TagRules(notation, Parameters(tool.parameters))
        case QuoteNotation():
            return QuoteRules(notation)
    return JsonRules()


def _reasoning(chat: Chat, layout: ReplyLayout) -> list[str]:
    """A lazy terminal wins wherever it matches, so what begins like a thought is one, as for the reader."""
    opening, closing = literal(layout.reasoning.opening), literal(layout.reasoning.closing)
    rules = [f"think[lazy]: SPACE {opening}", f"thought[lazy]: ANY {closing}"]
    rest = "thought BREAK? reply"
    if chat.callable_tools and (triggers := layout.calls.triggers_in_reasoning):
        rules.append(f"unclosed[lazy]: ANY {_any_of(triggers)}")
        rest += " | unclosed calls"
    if layout.is_thinking:
        return [*rules, f"start: {rest}"]
    if layout.may_think:
        return [*rules, f"start: think ({rest}) | reply"]
    return [f"start: {'BREAK?' if layout.has_thought else ''} reply"]


def _reply(
    chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None, answer: str | None
) -> list[str]:
    """The rule for all that follows any reasoning. `answer` is the rule for text that has a form."""
    calls, trigger = layout.calls, _any_of(layout.calls.triggers)
    only_calls = [f"{trigger}{'' if calls.needs_trigger else '?'} calls"] if chat.callable_tools else []
    if chat.tool_choice.mode == "required":
        return [f"reply: {only_calls[0]}"]
    if only_calls and constraint and constraint.kind == "grammar":  # it may spell the trigger too
        return [f"lead[lazy]: SPACE {trigger}", "reply: answer | lead calls"]
    if answer:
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
