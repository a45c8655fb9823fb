"""The content blocks of a request, and their cache markers."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.unsupported import not_text

_BILLING_HEADER = "x-anthropic-billing-header:"


class CacheControl(Struct, frozen=True, forbid_unknown_fields=True):
    USUAL_TTL: ClassVar[str] = "5m"

    type: Literal["ephemeral"] | None = None
    ttl: str | None = None
    scope: str | None = None  # agents ask to share more widely, but a cache is only ever its tenant's


def mark(builder: ConversationBuilder, control: CacheControl | None, path: str) -> None:
    if control:
        ttl = control.USUAL_TTL if control.ttl is None else control.ttl
        builder.mark(ttl, f"{path}.cache_control".lstrip("."))


class Block(Struct, frozen=True, kw_only=True):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | Block | None" = None
    is_error: bool | None = None
    cache_control: CacheControl | None = None


Content = str | list[Block]


def add_system(builder: ConversationBuilder, content: Content, path: str) -> None:
    """Adds the system text, less the billing line that agents put first, which would defeat the cache."""
    builder.begin_turn("system")
    for number, block in enumerate(_blocks(content)):
        text = _text(block, f"{path}[{number}]")
        if number == 0 and text.startswith(_BILLING_HEADER):
            text = text.partition("\n")[2].lstrip("\n")
        if text:
            builder.add_text(text)
        mark(builder, block.cache_control, f"{path}[{number}]")


def add_turn(builder: ConversationBuilder, role: str, content: Content, path: str) -> None:
    builder.begin_turn(role)
    for number, block in enumerate(_blocks(content)):
        at = f"{path}[{number}]"
        match block.type:
            case "thinking":
                builder.add_reasoning(required(block.thinking, f"{at}.thinking"), at)
            case "redacted_thinking":
                pass  # another provider's, which only it can read
            case "tool_use":
                call_id, name = required(block.id, f"{at}.id"), required(block.name, f"{at}.name")
                builder.add_call(call_id, name, required(block.input, f"{at}.input"), at)
            case "tool_result":
                _add_result(builder, block, at)
            case _:
                builder.add_text(_text(block, at))
        mark(builder, block.cache_control, at)


def _add_result(builder: ConversationBuilder, result: Block, path: str) -> None:
    builder.begin_result(required(result.tool_use_id, f"{path}.tool_use_id"), failed=bool(result.is_error))
    for number, block in enumerate(_blocks(result.content or [])):
        builder.add_text(_text(block, f"{path}.content[{number}]"))
        mark(builder, block.cache_control, f"{path}.content[{number}]")
    builder.end_result()


def _blocks(content: Content | Block) -> list[Block]:
    if isinstance(content, str):
        return [Block(text=content)]
    return content if isinstance(content, list) else [content]


def _text(block: Block, path: str) -> str:
    if block.type != "text":
        raise not_text(f"{path}.type", block.type)
    return required(block.text, f"{path}.text")
