"""The tools and content blocks of a request, and their cache markers."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.tool_set import origin_of_tool
from saltgate.gateway.images import SentImage

_BILLING_HEADER = "x-anthropic-billing-header:"


class CacheControl(Struct, frozen=True):
    USUAL_TTL: ClassVar[str] = "5m"

    type: Literal["ephemeral"] | None = None
    ttl: str | None = None


def mark(builder: ConversationBuilder, control: CacheControl | None, path: str) -> None:
    if control:
        ttl = control.USUAL_TTL if control.ttl is None else control.ttl
        builder.mark(ttl, f"{path}.cache_control".lstrip("."))


class AnthropicTool(Struct, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(("custom",))

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    cache_control: CacheControl | None = None

    def add_to(self, builder: ConversationBuilder, path: str, *, is_found: bool = False) -> None:
        """Adds the tool, and its marker. One that `is_found` came in a message."""
        if self.type in (None, "custom"):
            params = f"{path}.name", f"{path}.input_schema"
            examples = (f"Example: {msgspec.json.encode(one).decode()}" for one in self.input_examples or ())
            builder.tools.add(
                required(self.name, params[0]),
                "\n".join(filter(None, [self.description, *examples])),
                required(self.input_schema, params[1]),
                strict=bool(self.strict),
                params=params,
                origin=origin_of_tool(is_found=is_found, is_deferred=self.defer_loading),
            )
        else:
            builder.tools.skip(str(self.type), path)
        mark(builder, self.cache_control, path)


class ChangedTool(Struct, frozen=True):
    """The tool that a message adds or removes: the `name` of the request's, or a new `definition`."""

    TYPES: ClassVar[frozenset[str]] = frozenset(("tool_reference", "tool_definition"))

    type: str
    name: str | None = None
    definition: AnthropicTool | None = None


class Source(Struct, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(("text", "content", "base64"))

    type: str = "base64"
    media_type: str | None = None
    data: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct, frozen=True, kw_only=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(
        ("text", "thinking", "tool_use", "tool_result", "document", "search_result", "compaction")
    ) | {"image", "tool_reference", "tool_addition", "tool_removal"}

    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | Block | None" = None
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    source: str | Source | None = None
    tool_name: str | None = None
    tool: ChangedTool | None = None
    cache_control: CacheControl | None = None


Content = str | list[Block]


def add_system(builder: ConversationBuilder, content: Content, path: str) -> None:
    """Adds the system text, less the billing line that agents put first, which would defeat the cache."""
    builder.begin_turn("system")
    for number, block in enumerate(_blocks(content)):
        at = f"{path}[{number}]"
        if number == 0 and block.text and block.text.startswith(_BILLING_HEADER):
            block = replace(block, text=block.text.partition("\n")[2].lstrip("\n"))
        if block.text != "":
            _add_content(builder, block, at)
        mark(builder, block.cache_control, at)


def add_turn(builder: ConversationBuilder, role: str, content: Content, path: str) -> None:
    builder.begin_turn(role)
    for number, block in enumerate(_blocks(content)):
        at = f"{path}[{number}]"
        match block.type:
            case "thinking":
                builder.add_reasoning(required(block.thinking, f"{at}.thinking"), at)
            case "tool_use":
                call_id, name = required(block.id, f"{at}.id"), required(block.name, f"{at}.name")
                builder.add_call(call_id, name, required(block.input, f"{at}.input"), at)
            case "tool_result":
                builder.begin_result(
                    required(block.tool_use_id, f"{at}.tool_use_id"), failed=bool(block.is_error)
                )
                _add_all(builder, block.content, f"{at}.content")
                builder.end_result()
            case _:
                _add_content(builder, block, at)
        mark(builder, block.cache_control, at)


def _add_all(builder: ConversationBuilder, content: Content | Block | None, path: str) -> None:
    for number, block in enumerate(_blocks(content or [])):
        _add_content(builder, block, f"{path}[{number}]")
        mark(builder, block.cache_control, f"{path}[{number}]")


def _add_content(builder: ConversationBuilder, block: Block, path: str) -> None:
    """Adds a block that can stand in any message, and inside another block."""
    match block.type, block.source:
        case "text", _:
            builder.add_text(required(block.text, f"{path}.text"))
        case "image", Source(type="base64", data=data):
            builder.add_image(SentImage.of(data, "image", f"{path}.source"))
        case "image", _:
            builder.add_image(SentImage.elsewhere("image", f"{path}.source"))
        case "document", Source(type="text" | "content") as source:
            _add_heading(builder, block.title, block.context)
            _add_all(builder, source.data or source.content, f"{path}.source.content")
        case "search_result" | "compaction", source:
            _add_heading(builder, block.title, source)
            _add_all(builder, block.content, f"{path}.content")
        case "tool_reference", _:
            builder.load_tool(required(block.tool_name, f"{path}.tool_name"), path)
        case "tool_addition" | "tool_removal", _:
            _change_tools(builder, block.type, required(block.tool, f"{path}.tool"), f"{path}.tool")
        case _:
            builder.add_unshown(block.type, f"{path}.type")


def _add_heading(builder: ConversationBuilder, *lines: object) -> None:
    for line in lines:
        if line and isinstance(line, str):
            builder.add_text(line)


def _change_tools(builder: ConversationBuilder, change: str, tool: ChangedTool, path: str) -> None:
    if tool.definition:
        tool.definition.add_to(builder, f"{path}.definition", is_found=True)
    if not (name := (tool.definition or tool).name):
        builder.tools.skip(tool.type, path)
    elif change == "tool_addition":
        builder.load_tool(name, path)
    else:
        builder.withdraw_tool(name)


def _blocks(content: Content | Block) -> list[Block]:
    if isinstance(content, str):
        return [Block(text=content)]
    return content if isinstance(content, list) else [content]
