"""A prompt in no dialect: text, token ids, or a conversation whose messages have typed parts."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from saltgate.billing.caching.breakpoints import MAX_MARKERS
from saltgate.engine.text.chat import Chat, Effort, Json, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.positions import MessagePosition, ToolPosition
from saltgate.gateway.errors import invalid

_BETWEEN_PARTS = "\n"


class TextPart(NamedTuple):
    text: str


class ReasoningPart(NamedTuple):
    text: str


class CallPart(NamedTuple):
    """A call of a tool. `arguments` are text if they are not a JSON object."""

    id: str
    name: str
    arguments: Json | str


class ImagePart(NamedTuple):
    """An image that was sent in the field `param`. Its header is within the limits, and has this size."""

    data: bytes
    media_type: str
    width: int
    height: int
    param: str


MessagePart = TextPart | ReasoningPart | CallPart | ImagePart


class ConversationMessage(Struct):
    """A tool's result has the role "tool", and the `call_id` that it answers."""

    role: str
    name: str | None = None
    call_id: str | None = None
    parts: list[MessagePart] = []

    def flattened(self, part_count: int | None = None) -> Json:
        """The message, or its first `part_count` parts, as chat templates take it."""
        texts, reasoning, calls = [], [], []
        for part in self.parts[:part_count]:
            match part:
                case TextPart(text):
                    texts.append(text)
                case ReasoningPart(text) if text:
                    reasoning.append(text)
                case CallPart(call_id, name, arguments):
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": call_id, "type": "function", "function": function})
        fields = {
            "role": self.role,
            "tool_call_id": self.call_id,
            "name": self.name,
            "content": _BETWEEN_PARTS.join(texts),
            "reasoning_content": _BETWEEN_PARTS.join(reasoning) or None,
            "tool_calls": calls or None,
        }
        return {name: value for name, value in fields.items() if value is not None}


class PartPosition(NamedTuple):
    """The position after so many parts of one message."""

    message: int
    parts: int


class CacheMarker(Struct, frozen=True):
    """A cache breakpoint as the request marks it, in the field `param`.

    One without a `position` gives the TTL of the implicit breakpoint, and comes after all others.
    """

    position: PartPosition | ToolPosition | None
    ttl: str
    param: str


class Conversation(Struct, frozen=True, dict=True):
    """Messages, and what they ask of the assistant's next turn. `Chat` explains the options."""

    messages: Sequence[ConversationMessage]
    markers: Sequence[CacheMarker] = ()
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer: JsonAnswer | None = None
    thinking: bool | None = None
    continues: bool = False
    effort: Effort | None = None
    template_options: Json = {}
    budget_param: str = ""
    unlisted_tools: Collection[str] = ()

    def __post_init__(self) -> None:
        if (count := len(self.markers)) > MAX_MARKERS:
            message = f"A request may mark {MAX_MARKERS} cache breakpoints, and this one marks {count}."
            raise invalid(self.markers[MAX_MARKERS].param, message)

    @cached_property
    def chat(self) -> Chat:
        """The conversation with each message's parts joined, for a model that reads only text."""
        return Chat(
            [message.flattened() for message in self.messages],
            tools=self.tools,
            tool_choice=self.tool_choice,
            answer=self.answer,
            thinking=self.thinking,
            continues=self.continues,
            effort=self.effort,
            template_options=self.template_options,
            budget_param=self.budget_param,
            unlisted_tools=self.unlisted_tools,
        )

    def position_in_chat(self, position: PartPosition | ToolPosition) -> MessagePosition | ToolPosition:
        if isinstance(position, ToolPosition):
            return position
        before = self.messages[position.message].flattened(position.parts)
        return MessagePosition(position.message, len(before["content"]), len(before.get("tool_calls", ())))


Prompt = Conversation | str | list[int]


class CacheOptions(Struct, frozen=True, kw_only=True):
    """What a request asks of the cache, besides its markers. `salt` and `key` each divide the tenant's cache.

    `default_ttl` is a TTL that must be on sale even if no marker takes it, and its field. `prewarm` is the
    field that asks for the prompt to be written and for nothing to be generated.
    """

    salt: str = ""
    key: str = ""
    implicit: bool = False
    default_ttl: tuple[str, str] | None = None
    prewarm: str | None = None

    def first_lease_param(self, prompts: Sequence[Prompt]) -> str | None:
        """The first field that asks for a lease, if any does."""
        chats = (prompt for prompt in prompts if isinstance(prompt, Conversation))
        return next((marker.param for chat in chats for marker in chat.markers), self.prewarm)
