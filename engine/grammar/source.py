"""The grammar for a chat's reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.grammar.schemas import Rewriter
from engine.text.chat import Chat, Json, Tool
from engine.text.layout import END_THINK, THINK, ReplyLayout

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
# At most one space at a time, or a model that favours whitespace would never get to the end.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_LOCATED = re.compile(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \t\r\n]*/", r"BREAK: /\n{1,2}/"]


@dataclass(frozen=True)
class Grammar:
    """`schemas` names, by line of `source`, the field of each schema that the caller wrote.

    `loose_tools` are the lines that may be given up, and `flaw` is an error that needs no compiler to find.
    """

    source: str
    schemas: dict[int, str]
    loose_tools: Collection[int] = ()
    flaw: str = ""

    def without_cause_of(self, error: str) -> "Grammar | None":
        """With any object in place of the arguments that the error is about, if those are a loose tool's."""
        located = _LOCATED.match(error)
        if not located or (line := int(located[1])) not in self.loose_tools:
            return None
        lines = self.source.split("\n")
        lines[line - 1] = f"{lines[line - 1].partition(':')[0]}: object"
        return replace(self, source="\n".join(lines))


class _Schema(NamedTuple):
    rule: str
    schema: Json
    param: str
    is_exact: bool


def grammars_for(chat: Chat, layout: ReplyLayout) -> list[Grammar]:
    """None if the reply is free. A second one asks less, for when the first cannot be compiled."""
    if not (chat.tools or chat.answer):
        return []
    strict_only = _grammar(chat, layout, every_tool=False)
    if chat.tool_choice.mode == "required" and not all(tool.strict for tool in chat.callable_tools):
        return [_grammar(chat, layout, every_tool=True), strict_only]
    return [strict_only]


def _grammar(chat: Chat, layout: ReplyLayout, *, every_tool: bool) -> Grammar:
    tools, calls = chat.callable_tools, layout.calls
    schemas: list[_Schema] = []
    if chat.answer and chat.answer.schema is not None:
        schemas.append(_Schema("answer", chat.answer.schema, chat.answer.param, chat.answer.is_exact))
    rules = [*_TERMINALS, f"object: {_json(_ANY_OBJECT, exact=True)}"]
    heads = []
    for index, tool in enumerate(tools):
        if is_enforced := tool.strict or every_tool:
            schemas.append(_Schema(f"arguments{index}", _arguments(tool), tool.param, tool.strict))
        heads.append(f"{_text(calls.head_for(tool.name))} {f'arguments{index}' if is_enforced else 'object'}")
    if tools:
        more = f" ({_text(calls.separator + calls.trigger)} call)*"
        rules.append(f"call: ({' | '.join(heads)}) {_text(calls.tail)}")
        rules.append(f"calls: call{more if calls.trigger and chat.tool_choice.parallel else ''}")

    # Text that begins like a thought must be one, or the reader would not agree on where calls are.
    rules += _reply("reply", chat, layout, "ANY")
    if layout.is_thinking or layout.may_think:
        opening = "" if layout.is_thinking else f"SPACE {_text(THINK)} "
        rules.append(f"thought[lazy]: {opening}ANY {_text(END_THINK)}")
        rules += _reply("direct", chat, layout, f"ANY & ~(SPACE {_text(THINK)} ANY)")
        rules.append(f"start: thought BREAK? reply{'' if layout.is_thinking else ' | direct'}")
    else:
        rules.append("start: reply")
    return _joined(schemas, rules)


def _joined(schemas: list[_Schema], rules: list[str]) -> Grammar:
    numbered, lines, flaw = dict(enumerate(schemas, 1)), [], ""
    for line, one in numbered.items():
        rewriter = Rewriter()
        lines.append(f"{one.rule}: {_json(rewriter.rewrite(one.schema), exact=one.is_exact)}")
        if one.is_exact and rewriter.problem:
            flaw = flaw or f"at {line}(1): {rewriter.problem}"
    loose = [line for line, one in numbered.items() if one.rule != "answer" and not one.is_exact]
    return Grammar("\n".join(lines + rules), {line: one.param for line, one in numbered.items()}, loose, flaw)


def _reply(name: str, chat: Chat, layout: ReplyLayout, text: str) -> list[str]:
    """The rule for all that follows any reasoning. `text` is the terminal that free text must match."""
    calls, terminal = layout.calls, name.upper()
    only_calls = [f"{_text(calls.trigger) if calls.trigger else ''} calls"] if chat.callable_tools else []
    if chat.tool_choice.mode == "required":
        return [f"{name}: {only_calls[0]}"]
    if chat.answer:
        return [f"{name}: {' | '.join(['object' if chat.answer.schema is None else 'answer', *only_calls])}"]
    if not calls.trigger:
        heads = " | ".join(_text(calls.head_for(tool.name)) for tool in chat.tools)
        return [
            f"{terminal}: {text} & ~(SPACE ({heads}) ANY)",
            f"{name}: {' | '.join([f'{terminal}?', *only_calls])}",
        ]
    if not only_calls:
        return [f"{terminal}: {text} & ~(ANY {_text(calls.trigger)} ANY)", f"{name}: {terminal}?"]
    return [
        f"{terminal}: {text}",
        f"{name}_lead[lazy]: {terminal} {_text(calls.trigger)}",
        f"{name}: {terminal}? | {name}_lead calls",
    ]


def _arguments(tool: Tool) -> Json:
    """A function takes the arguments that it lists, unless its schema says more."""
    schema = tool.parameters | _ANY_OBJECT
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


def _json(schema: Json, *, exact: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE | {'lenient': not exact}})}"


def _text(literal: str) -> str:
    return json.dumps(literal)


def explained(grammar: Grammar, error: str) -> tuple[str, str]:
    """The field at fault and the cause, from llguidance's error without its quotation of the grammar."""
    located = _LOCATED.match(error)
    param = grammar.schemas.get(int(located[1]) if located else 1) or grammar.schemas[1]
    cause = re.split(r"\n +\d+ \| |\n<state>", error[located.end() if located else 0 :], maxsplit=1)[0]
    return param, " ".join(word for word in cause.split() if word.strip("^"))[:300]
