"""How a model marks its reasoning and its tool calls in a reply."""

from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
SPACE = " \t\r\n"


@dataclass(frozen=True)
class CallFormat:
    """A call is `trigger`, `head` with the tool's name in it, the arguments as JSON, and `tail`.

    Without a trigger, a call can only be told from text by being the whole reply.
    """

    trigger: str
    head: str
    tail: str
    separator: str = "\n"

    def head_for(self, name: str) -> str:
        return self.head % name

    def write(self, name: str, arguments: str) -> str:
        return f"{self.trigger}{self.head_for(name)}{arguments}{self.tail}"


TAGGED = CallFormat(
    "<tool_call>", '\n{"name": "%s", "arguments": ', "}\n</tool_call>"
)  # Hermes, Qwen, SmolLM
BARE = CallFormat("", '{"name": "%s", "parameters": ', "}")  # Llama 3
CALL_FORMATS = (TAGGED, BARE)

REPLY_MARKERS = (THINK, END_THINK, "<tool_call>", "</tool_call>")
"""A reply shows these even where they are control tokens, so that grammars and readers need only text."""


@dataclass(frozen=True)
class ReplyLayout:
    """A reply that `may_think` can begin with `THINK`. If it `is_thinking`, the prompt ended with that."""

    calls: CallFormat = TAGGED
    may_think: bool = False
    is_thinking: bool = False
