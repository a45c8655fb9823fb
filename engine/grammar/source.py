"""The grammar for a chat's reply, in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.grammar import lark, tags
from saltgate.engine.grammar.notation import json_of, literal, regex
from saltgate.engine.grammar.schemas import SchemaRewriter
from saltgate.engine.ignored import Ignored
from saltgate.engine.sampling_params import OutputConstraint
from saltgate.engine.text.chat import Chat, Json, Tool
from saltgate.engine.text.layout import END_THINK, THINK, CallFormat, ReplyLayout, Spellings, pattern_of
from saltgate.engine.text.parameters import Parameters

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
_LOCATED = re.compile(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \t\r\n]*/", r"BREAK: /\n{1,2}/"]


class OptionalRules(NamedTuple):
    """The lines of a tool's enforced arguments, and the rule to use if they are given up."""

    lines: range
    rule: str


@dataclass(frozen=True)
class Grammar:
    """A grammar's `source`, with what it takes to explain a compiler's error or to work around it.

    `schemas` names, by line, the field of each schema that the caller wrote. `loose_tools` are the lines that
    may be given up, and `flaw` is an error that needs no compiler to find. `ignored` is what it does
    not enforce.
    """

    source: str
    schemas: dict[int, str]
    loose_tools: Mapping[int, OptionalRules] = field(default_factory=dict)
    flaw: str = ""
    ignored: tuple[Ignored, ...] = ()

    def without_cause_of(self, error: str) -> "Grammar | None":
        """This grammar with any arguments allowed for the tool at fault, or `None` if that is strict."""
        located = _LOCATED.match(error)
        if not located or not (loose := self.loose_tools.get(int(located[1]))):
            return None
        lines, start = self.source.split("\n"), loose.lines.start - 1
        rule = f"{lines[start].partition(':')[0]}: {loose.rule}"
        lines[start : start + len(loose.lines)] = [rule] + [""] * (len(loose.lines) - 1)
        return replace(self, source="\n".join(lines))


class _Schema(NamedTuple):
    """The rules made from one of the caller's schemas. Without an `otherwise`, they cannot be given up."""

    lines: list[str]
    param: str
    problem: str | None = None
    otherwise: str | None = None


def grammars_for(
    chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None = None
) -> list[Grammar]:
    """The grammars to try: none for a free reply, and a laxer second in case the first does not compile."""
    if not (chat.tools or chat.answer or constraint):
        return []
    is_required = chat.tool_choice.mode == "required"
    first = _grammar(chat, layout, constraint, every_tool=is_required)
    if is_required and not first.flaw and not all(tool.strict for tool in chat.callable_tools):
        return [first, _grammar(chat, layout, constraint, every_tool=False)]
    return [first]


def grammar_for_constraint(constraint: OutputConstraint) -> Grammar:
    """The grammar for the reply to a raw prompt. Raises `InvalidRequestError`."""
    return _joined([_constrained(constraint)], ["start: answer"])


def _constrained(constraint: OutputConstraint, unlike: str = "") -> _Schema:
    """The rule `answer`. A regular expression or a choice does not match the terminal that it is `unlike`."""
    kind, value, param = constraint.kind, constraint.value, constraint.param
    if kind == "json":
        return _in_json("answer", value, param, exact=True)
    if kind == "grammar":
        try:
            return _Schema(f"answer: {lark.nested(value)}".split("\n"), param)
        except ValueError as error:
            raise InvalidRequestError(f"'{param}' cannot be enforced: {error}.", param=param) from None
    text = regex(value) if kind == "regex" else " | ".join(map(literal, value))
    return _Schema([f"ANSWER: ({text}){unlike and f' & ~({unlike})'}", "answer: ANSWER"], param)


def _grammar(
    chat: Chat, layout: ReplyLayout, constraint: OutputConstraint | None, *, every_tool: bool
) -> Grammar:
    calls = layout.calls
    schemas: list[_Schema] = []
    if constraint:
        like_calls = f"SPACE {literal(calls.trigger)} ANY" if chat.callable_tools else ""
        schemas.append(_constrained(constraint, like_calls))
    if chat.answer and chat.answer.schema is not None:
        schemas.append(_in_json("answer", chat.answer.schema, chat.answer.param, exact=chat.answer.is_exact))
    rules = [*_TERMINALS, f"object: {json_of(_ANY_OBJECT, exact=True)}"]
    choices = []
    for index, tool in enumerate(chat.callable_tools):
        arguments = "any_tags" if calls.has_tags else "object"
        if calls.has_tags and (lines := tags.loose_rules(f"loose{index}", Parameters(tool.parameters))):
            schemas.append(_Schema(lines, tool.param))
            arguments = f"loose{index}"
        if tool.strict or every_tool:
            enforced = _enforced(f"arguments{index}", tool, calls)
            schemas.append(enforced._replace(otherwise=None if tool.strict else arguments))
            arguments = f"arguments{index}"
        # Each head is one terminal: the lexer would pass over a part of one that free text can match too.
        choices.append(f"{regex(calls.head_pattern(tool.name))} {arguments}")
    if choices:
        more = f"({literal(calls.separator)} call)*" if calls.separator and chat.tool_choice.parallel else ""
        rules.append(f"call: ({' | '.join(choices)}) {_any_of(calls.tails)}")
        rules.append(f"calls: {_any_of(calls.openings)} call {more} {_any_of((calls.closing,))}")
        rules += tags.SHARED_RULES if calls.has_tags else []

    rules += _reply(chat, layout, constraint)
    # A lazy terminal wins wherever it matches, so what begins like a thought is one, as for the reader.
    rules += [f"think[lazy]: SPACE {literal(THINK)}", f"thought[lazy]: ANY {literal(END_THINK)}"]
    if layout.is_thinking:
        rules.append("start: thought BREAK? reply")
    else:
        rules.append("start: (think thought BREAK?)? reply" if layout.may_think else "start: reply")
    return _joined(schemas, rules)


def _enforced(rule: str, tool: Tool, calls: CallFormat) -> _Schema:
    if not calls.has_tags:
        return _in_json(rule, _arguments(tool), tool.param, exact=tool.strict)
    written = tags.EnforcedTags(rule, _arguments(tool), exact=tool.strict)
    return _Schema(written.lines, tool.param, written.problem)


def _in_json(rule: str, schema: Json, param: str, *, exact: bool) -> _Schema:
    rewriter = SchemaRewriter()
    line = f"{rule}: {json_of(rewriter.rewrite(schema), exact=exact)}"
    return _Schema([line], param, rewriter.problem if exact else None)


def _joined(schemas: list[_Schema], rules: list[str]) -> Grammar:
    lines: list[str] = []
    params: dict[int, str] = {}
    loose: dict[int, OptionalRules] = {}
    flaw = ""
    for one in schemas:
        numbers = range(len(lines) + 1, len(lines) + len(one.lines) + 1)
        lines += one.lines
        params |= dict.fromkeys(numbers, one.param)
        if one.otherwise:
            loose |= dict.fromkeys(numbers, OptionalRules(numbers, one.otherwise))
        if one.problem:
            flaw = flaw or f"at {numbers.start}(1): {one.problem}"
    return Grammar("\n".join(lines + rules), params, loose, flaw)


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


def explained(grammar: Grammar, error: str) -> tuple[str, str]:
    """The field at fault and the cause, from llguidance's error without its quotation of the grammar."""
    located = _LOCATED.match(error)
    param = grammar.schemas.get(int(located[1]) if located else 1) or grammar.schemas[1]
    cause = re.split(r"\n +\d+ \| |\n<state>", error[located.end() if located else 0 :], maxsplit=1)[0]
    return param, " ".join(word for word in cause.split() if word.strip("^"))[:300]
