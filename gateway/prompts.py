"""A prompt in no dialect: text, token ids, or a conversation whose messages have typed parts."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from saltgate.billing.caching.breakpoints import MAX_MARKERS
from saltgate.engine.text.chat import Chat, Effort, Json, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.images import image_mark, without_marks
from saltgate.engine.text.positions import MessagePosition, ToolPosition
from saltgate.gateway.errors import invalid
from saltgate.gateway.images import ImagePart, SentImage

T = TypeVar("T")

_BETWEEN_PARTS = "\n"


class _ComputedOnce(Generic[T]):
    """Python 3.11's `cached_property` has one lock for all instances, so a thread would hold up the loop."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class TextPart(NamedTuple):
    text: str


class ReasoningPart(NamedTuple):
    text: str


class CallPart(NamedTuple):
    """A call of a tool. `arguments` are text if they are not a JSON object."""

    id: str
    name: str
    arguments: Json | str


MessagePart = TextPart | ReasoningPart | CallPart | SentImage | ImagePart
"""A dialect gives a `SentImage`. A backend gets it as an `ImagePart`, or gets a note in its place."""


def note_in_place_of(kind: str) -> str:
    return f"[Content of type {kind[:50]!r} was left out here, because you cannot read it.]"


class ConversationMessage(Struct):
    """A tool's result has the role "tool", and the `call_id` that it answers."""

    role: str
    name: str | None = None
    call_id: str | None = None
    parts: list[MessagePart] = []

    def flattened(self, part_count: int | None = None, image_numbers: Iterator[int] | None = None) -> Json:
        """The message, or its first `part_count` parts, as chat templates take it.

        In a conversation that shows images, `image_numbers` gives each its index.
        """
        is_bare = (part_count, image_numbers, self.name, self.call_id) == (None, None, None, None)
        if is_bare and len(self.parts) == 1 and isinstance(only := self.parts[0], TextPart):  # as most are
            return {"role": self.role, "content": only.text}
        content, reasoning, calls = [], [], []
        separator = ""  # only two texts have one between them
        for part in self.parts[:part_count]:
            match part:
                case TextPart(text):
                    content += [separator, without_marks(text) if image_numbers else text]
                    separator = _BETWEEN_PARTS
                case ImagePart() if image_numbers:
                    content.append(image_mark(next(image_numbers), part))
                    separator = ""
                case ReasoningPart(text) if text:
                    reasoning.append(text)
                case CallPart(call_id, name, arguments):
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": call_id, "type": "function", "function": function})
        fields = {
            "role": self.role,
            "tool_call_id": self.call_id,
            "name": self.name,
            "content": "".join(content),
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
        if (marked := len(self.markers)) > MAX_MARKERS:
            message = f"A request may mark {MAX_MARKERS} cache breakpoints, and this one marks {marked}."
            raise invalid(self.markers[MAX_MARKERS].param, message)

    @_ComputedOnce
    def all_images(self) -> list[SentImage | ImagePart]:
        return [
            part for one in self.messages for part in one.parts if isinstance(part, (SentImage, ImagePart))
        ]

    @_ComputedOnce
    def images(self) -> list[ImagePart]:
        """Those that the model is shown."""
        return [image for image in self.all_images if isinstance(image, ImagePart)]

    @property
    def asks_about_an_image(self) -> bool:
        question = self.messages[self.start_of_question :] if self.all_images else ()
        parts = (part for message in question if message.role == "user" for part in message.parts)
        return any(isinstance(part, SentImage | ImagePart) for part in parts)

    @property
    def start_of_question(self) -> int:
        """The index of the first message that the assistant has yet to answer."""
        roles = [message.role for message in self.messages[: -1 if self.continues else None]]
        return max((index + 1 for index, role in enumerate(roles) if role == "assistant"), default=0)

    @_ComputedOnce
    def chat(self) -> Chat:
        """The conversation with each message's parts joined, and a mark in the text for each image."""
        image_numbers = count() if self.images else None
        return Chat(
            [message.flattened(None, image_numbers) for message in self.messages],
            tools=self.tools,
            tool_choice=self.tool_choice,
            answer=self.answer,
            thinking=self.thinking,
            continues=self.continues,
            effort=self.effort,
            template_options=self.template_options,
            budget_param=self.budget_param,
            unlisted_tools=self.unlisted_tools,
            images=self.images,
        )

    def position_in_chat(self, position: PartPosition | ToolPosition) -> MessagePosition | ToolPosition:
        if isinstance(position, ToolPosition):
            return position
        before = self.messages[position.message].flattened(position.parts, count())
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
        for prompt in prompts:
            if isinstance(prompt, Conversation) and prompt.markers:
                return prompt.markers[0].param
        return self.prewarm
