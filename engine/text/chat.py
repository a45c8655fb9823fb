"""A conversation, and what it asks of the assistant's next turn."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

import msgspec

Json = dict[str, Any]
Message = Mapping[str, Any]
"""As chat templates take it. Beside `role` and `content` it may have `name`, `reasoning_content`,
`tool_calls` (whose arguments are an object, or text if they are not JSON) and `tool_call_id`."""
ImageDetail = Literal["auto", "low", "high"]


class ChatImage(Protocol):
    """A PNG, JPEG, WebP or GIF file from the request's field `param`. `digest` is the SHA-256 of its `data`.

    Its size is as it is stored, before it is turned as its EXIF says.
    """

    @property
    def data(self) -> bytes: ...
    @property
    def media_type(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...
    @property
    def digest(self) -> bytes: ...
    @property
    def detail(self) -> ImageDetail: ...
    @property
    def param(self) -> str: ...


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `param` is the request's field that its schema came from."""

    name: str
    description: str | None
    parameters: Json
    strict: bool
    param: str

    @property
    def declaration(self) -> Json:
        described = {"description": self.description} if self.description else {}
        function = {"name": self.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    """Whether a reply may or must call tools: only those in `names`, if any. It never changes the prompt."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] = ()
    parallel: bool = True


@dataclass(frozen=True)
class JsonAnswer:
    """The JSON that a reply must be: as its `schema` says, or without one any object.

    Unless it `is_exact`, keywords that cannot be enforced are left out. One that `is_called_strict` was so in
    its request's own words, which some upstreams wait for, and which others refuse for most schemas.
    """

    schema: Json | None
    param: str
    is_exact: bool = True
    description: str | None = None
    is_called_strict: bool = False
    name: str | None = None


@dataclass(frozen=True)
class Effort:
    """A level of reasoning such as "low", in the caller's own word, from the request's field `param`."""

    level: str
    param: str


@dataclass(frozen=True)
class Chat:
    """A conversation as a chat template takes it.

    If it `continues`, the reply goes on from the last message, which is the assistant's.
    `thinking` turns a model's reasoning on or off and `effort` says how much is wanted, where its template
    has such switches. `template_options` are further variables for the template. `budget_param` is the field
    that gave a budget for reasoning, if any did. The `unlisted_tools` are declared by the message that loads
    them, so the prompt's beginning stays as it was. Each of the `images` has a mark in a message's content.
    """

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer: JsonAnswer | None = None
    thinking: bool | None = None
    continues: bool = False
    effort: Effort | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    budget_param: str = ""
    unlisted_tools: Collection[str] = ()
    images: Sequence[ChatImage] = ()

    @property
    def listed_tools(self) -> Sequence[Tool]:
        """Those that the prompt begins with. It needs at least one, to say how tools are called."""
        return [tool for tool in self.tools if tool.name not in self.unlisted_tools] or self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        offered = () if choice.mode == "none" else self.tools
        return [tool for tool in offered if not choice.names or tool.name in choice.names]

    def texts(self) -> list[str]:
        """All that a prompt may show, with what is not text as JSON."""
        values = [value for message in self.messages for value in message.values()]
        values += [tool.declaration for tool in self.tools]
        values += self.template_options.values()
        values += [self.answer.schema, self.answer.description or ""] if self.answer else []
        return [one if isinstance(one, str) else msgspec.json.encode(one).decode() for one in values]


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of some JSON in which each string and each key is changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [each_text(item, change) for item in value]
    if hasattr(value, "items"):
        return {
            change(key): change(item) if isinstance(item, str) else each_text(item, change)
            for key, item in value.items()
        }
    return value
