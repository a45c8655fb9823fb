"""How a model marks its reasoning and its tool calls in a reply."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace

THINK, END_THINK = "<think>", "</think>"
SPACE = " \t\r\n"

CALL_ID = "{id}"
SHORT_ID = "[A-Za-z0-9]{9}"

# Arguments as tags: a key, its value and the value's end for each, and then the end of all.
KEY, END_KEY, END_VALUE, END_ARGUMENTS = "\n<parameter=", ">\n", "\n</parameter>", "\n</function>"

Spellings = tuple[str, ...]
"""The ways in which models write one piece of a format, with the usual one first."""


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls: `trigger`, an opening, calls with `separator` between, `closing`.

    A call is a head around the tool's name, the arguments, and a tail. A `CALL_ID` in those is never read.
    The arguments are JSON unless the format `has_tags`. Without a separator, a reply has one call at most.
    Unless the format `needs_trigger`, a reply that begins with a head is a call too.
    """

    trigger: str
    before_name: Spellings
    after_name: Spellings
    tails: Spellings
    separator: str
    _: KW_ONLY
    openings: Spellings = ("",)
    closing: str = ""
    has_tags: bool = False
    needs_trigger: bool = True

    def heads_for(self, name: str) -> list[str]:
        return [f"{before}{name}{after}" for before in self.before_name for after in self.after_name]

    def head_pattern(self, name: str | None = None) -> str:
        """A pattern for a call's head. Without a `name`, its group takes any that nothing in it could end."""
        name_pattern = r'([^"\[>]+)' if name is None else escaped(name)
        return pattern_of(self.before_name) + name_pattern + pattern_of(self.after_name)

    def write(self, name: str, arguments: str) -> str:
        """One call, in the usual spelling."""
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Iterable[tuple[str, str]]) -> str:
        """A turn's calls, from the name and the arguments of each."""
        opening = (self.trigger if self.needs_trigger else "") + self.openings[0]
        written = (f"{self.heads_for(name)[0]}{arguments}{self.tails[0]}" for name, arguments in calls)
        return opening + self.separator.join(written) + self.closing


TAGGED = CallFormat(  # Hermes, Qwen2.5, Qwen3, SmolLM
    "<tool_call>", ('\n{"name": "',), ('", "arguments": ',), ("}\n</tool_call>",), "\n<tool_call>"
)
PARAMETERS = CallFormat(  # Qwen3.5, Qwen3-Coder
    "<tool_call>", ("\n<function=",), (">",), ("\n</tool_call>",), "\n<tool_call>", has_tags=True
)
LISTED = CallFormat(  # Mistral 7B and Nemo
    "[TOOL_CALLS]",
    ('{"name": "',),
    ('", "arguments": ',),
    ("}", ', "id": "{id}"}'),
    ", ",
    openings=("[", " ["),
    closing="]",
)
NAMED = CallFormat(  # Mistral Small 3.2, Ministral 3
    "[TOOL_CALLS]", ("",), ("[ARGS]", "[CALL_ID]{id}[ARGS]"), ("",), "[TOOL_CALLS]"
)
BARE = CallFormat(  # Llama 3
    "<|python_tag|>",
    ('{"name": "', '{"type": "function", "name": "'),
    ('", "parameters": ',),
    ("}",),
    "",
    needs_trigger=False,
)
GRANITE = replace(LISTED, trigger="<|tool_call|>", tails=("}",))
CALL_FORMATS = (TAGGED, PARAMETERS, LISTED, NAMED, BARE, GRANITE)

REPLY_MARKERS = {THINK, END_THINK, "</tool_call>", "[CALL_ID]", "[ARGS]"} | {
    one.trigger for one in CALL_FORMATS
}
"""Markers that a reply shows even where they are control tokens, so grammars and readers need only text."""


@dataclass(frozen=True)
class ReplyLayout:
    """A reply's form. If it `may_think` it can open with `THINK`; if it `is_thinking`, the prompt did."""

    calls: CallFormat = TAGGED
    may_think: bool = False
    is_thinking: bool = False


def pattern_of(spellings: Spellings) -> str:
    """A regular expression that matches any of the spellings."""
    return f"(?:{'|'.join(SHORT_ID.join(map(escaped, one.split(CALL_ID))) for one in spellings)})"


def escaped(text: str) -> str:
    """`text` as a regular expression on one line, which Python and llguidance read alike."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)
