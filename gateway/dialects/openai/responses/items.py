"""The items of a response's input and output, reduced to what a prompt can show."""

from typing import Any, ClassVar, Literal, Self, cast, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saltgate.engine.text.chat import Json
from saltgate.engine.text.parts import ReplyPart
from saltgate.gateway.dialects.blocks import arguments_of
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.openai.caching import Markable
from saltgate.gateway.dialects.openai.freeform import InputReader
from saltgate.gateway.dialects.openai.images import ImageUrl, detail_of
from saltgate.gateway.dialects.openai.responses.tools import (
    CallKind,
    ResponsesTool,
    ToolNames,
    echoed,
)
from saltgate.gateway.dialects.openai.tools import TOOL_SEARCH
from saltgate.gateway.errors import unsupported
from saltgate.gateway.images import SentImage
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import note_in_place_of

ItemRole = Literal["system", "developer", "user", "assistant"]
ResultKind = Literal["function_call_output", "custom_tool_call_output", "tool_search_output"]
ItemKind = ItemRole | CallKind | ResultKind | Literal["reasoning", "additional_tools"]

CALL_KINDS, RESULT_KINDS = get_args(CallKind), get_args(ResultKind)

MAX_STORED_IMAGE_BYTES = 16 * 2**20

_IMAGE = "input_image"
_ID_PREFIXES = {
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
}


class ItemImage(Struct, frozen=True, omit_defaults=True):
    """An image as it was sent. One that `is_dropped` was too old for the room that a stored response has."""

    url: str | None = None
    detail: str | None = None
    file_id: str | None = None
    is_dropped: bool = False

    def sent(self, param: str, omissions: Omissions) -> SentImage:
        if self.is_dropped:
            problem = f"a stored response keeps its last {MAX_STORED_IMAGE_BYTES >> 20} MiB of images"
            return SentImage(_IMAGE, param, problem=problem)
        if self.file_id and not self.url:
            return SentImage.elsewhere(_IMAGE, param)
        return SentImage.of(self.url, _IMAGE, param, detail_of(self.detail, f"{param}.detail", omissions))

    def wire(self) -> Json:
        return {
            "type": _IMAGE,
            "image_url": self.url,
            "file_id": self.file_id,
            "detail": self.detail or "auto",
        }


class Item(Struct, frozen=True, omit_defaults=True):
    """An item of input or output, also as it is stored. A call's one text is its arguments or its input.

    Each of its `images` stands in place of the text with that index.
    """

    kind: ItemKind
    texts: list[str]
    call_id: str = ""
    name: str = ""
    id: str = ""
    namespace: str = ""
    tools: list[ResponsesTool] = []
    images: dict[int, ItemImage] = {}

    @classmethod
    def of(cls, part: ReplyPart, names: ToolNames) -> Self:
        if part.kind != "call":
            return cls("assistant" if part.kind == "text" else "reasoning", [part.text])
        kind, name, namespace = names.called(part.name)
        text = InputReader.whole(part.text) if kind == "custom_tool_call" else part.text
        return cls(kind, [text], part.call_id, name, namespace=namespace)

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def named(self, response_id: str, position: str) -> Self:
        """The item with an id that names its response, so `item_reference` needs no table of its own."""
        prefix = _ID_PREFIXES.get(self.kind, "msg")
        return (
            self if self.id else replace(self, id=f"{prefix}_{response_id.removeprefix('resp_')}_{position}")
        )

    def wire(self, status: str = "completed") -> Json:
        return {"id": self.id, "type": self.kind, "status": status} | self._own_fields()

    def wire_part(self, text: str) -> Json:
        if self.kind == "assistant":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "reasoning_text" if self.kind == "reasoning" else "input_text", "text": text}

    def _wire_parts(self) -> list[Json]:
        return [
            self.images[index].wire() if index in self.images else self.wire_part(text)
            for index, text in enumerate(self.texts)
        ]

    def _own_fields(self) -> Json:
        called = {"call_id": self.call_id, "name": self.name} | (
            {"namespace": self.namespace} if self.namespace else {}
        )
        search = {"call_id": self.call_id, "execution": "client"}
        match self.kind:
            case "function_call":
                return called | {"arguments": self.text}
            case "custom_tool_call":
                return called | {"input": self.text}
            case "tool_search_call":
                return search | {"arguments": arguments_of(ReplyPart("call", self.text))}
            case "function_call_output" | "custom_tool_call_output":
                return {"call_id": self.call_id, "output": self._wire_parts() if self.images else self.text}
            case "tool_search_output":
                return search | {"tools": echoed(self.tools)}
            case "additional_tools":
                return {"role": "developer", "tools": echoed(self.tools)}
        content = self._wire_parts()
        if self.kind == "reasoning":
            return {"summary": [], "content": content}
        return {"type": "message", "role": self.kind, "content": content}


def with_the_last_images(items: list[Item]) -> list[Item]:
    """The items to store. Without a bound, an agent's screenshots would soon end its conversation."""
    room, kept = MAX_STORED_IMAGE_BYTES, []
    for item in reversed(items):
        images = {}
        for index, image in reversed(item.images.items()):
            room -= len(msgspec.json.encode(image))
            images[index] = image if room >= 0 else ItemImage(is_dropped=True)
        kept.append(replace(item, images=dict(reversed(images.items()))))
    return kept[::-1]


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


class InputPart(Markable, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(
        ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text", _IMAGE)
    )

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None  # some clients send it as Chat has it
    file_id: str | None = None
    detail: str | None = None

    @property
    def image(self) -> ItemImage:
        given = ImageUrl.of(self.image_url)
        return ItemImage(given.url, self.detail or given.detail, self.file_id)

    def content(self, path: str) -> str:
        if self.type not in self.TYPES or self.type == _IMAGE:
            return note_in_place_of(self.type)
        name = "refusal" if self.type == "refusal" else "text"
        return str(required(getattr(self, name), f"{path}.{name}"))


class InputItem(Markable, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(("message", "agent_message", "item_reference", *_ID_PREFIXES))

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: ItemRole | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | InputPart | None = None
    execution: str | None = None
    tools: list[ResponsesTool] | None = None

    @property
    def referred_id(self) -> str | None:
        is_bare = self.type is None and self.role is None
        return self.id if self.type == "item_reference" or is_bare else None

    @property
    def parts(self) -> tuple[str, list[InputPart]]:
        """The item's content parts, and the name of the field that they are in."""
        name = "output" if self.type in RESULT_KINDS else "content"
        name = "summary" if self.type == "reasoning" and not self.content else name
        if isinstance(given := getattr(self, name), InputPart):
            return name, [given]
        return name, [InputPart(text=given)] if isinstance(given, str) else given or []

    def item(self, path: str) -> Item | None:
        """The item, or `None` if it records what another provider did, such as a call of a hosted tool."""
        tools, is_by_client = self.tools or [], self.call_id and self.execution != "server"
        match self.type:
            case "item_reference":
                required(self.id, f"{path}.id")
            case "compaction_trigger" | "configuration_update":
                raise unsupported(f"{path}.type", f"The item {self.type!r} at '{path}'")
            case "function_call" | "custom_tool_call":
                return self._call(required(self.name, f"{path}.name"), path)
            case "tool_search_call" if is_by_client:
                return self._call(TOOL_SEARCH, path)
            case "tool_search_output" if is_by_client:
                return Item("tool_search_output", [], self._call_id(path), tools=tools)
            case "tool_search_output" | "additional_tools":
                return Item("additional_tools", [], tools=tools)
            case (
                None
                | "message"
                | "agent_message"
                | "reasoning"
                | "function_call_output"
                | "custom_tool_call_output"
            ):
                return self._with_texts(path)
        return None

    def _call(self, name: str, path: str) -> Item:
        field = "input" if self.type == "custom_tool_call" else "arguments"
        given = required(getattr(self, field), f"{path}.{field}")
        text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
        return Item(
            cast(CallKind, self.type), [text], self._call_id(path), name, namespace=self.namespace or ""
        )

    def _with_texts(self, path: str) -> Item:
        name, parts = self.parts
        texts = [part.content(f"{path}.{name}[{number}]") for number, part in enumerate(parts)]
        if self.type == "reasoning":
            return Item("reasoning", texts)
        required(getattr(self, name), f"{path}.{name}")
        images = {number: part.image for number, part in enumerate(parts) if part.type == _IMAGE}
        # A tool's output that answers no call, and another agent's message, come to the model as the user's.
        if self.type in RESULT_KINDS and (self.call_id or not self.name):
            return Item(cast(ResultKind, self.type), texts, self._call_id(path), images=images)
        role = required(self.role, f"{path}.role") if self.type in (None, "message") else "user"
        return Item(role, texts or [""], images=images)

    def _call_id(self, path: str) -> str:
        return required(self.call_id, f"{path}.call_id")
