"""The content blocks of a request. A block has one member, whose name is its type."""

import json
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.unsupported import not_text
from saltgate.gateway.errors import ApiError, invalid

_USUAL_TTL = "5m"


class CachePoint(Struct, frozen=True):
    type: Literal["default"] = "default"
    ttl: str | None = None

    def mark(self, builder: ConversationBuilder, path: str) -> None:
        builder.mark(_USUAL_TTL if self.ttl is None else self.ttl, f"{path}.cachePoint")


class OneOf(Struct, frozen=True, kw_only=True, rename="camel"):
    def member(self, path: str) -> str:
        """The name of the one member that is set."""
        fields = zip(self.__struct_fields__, self.__struct_encode_fields__, strict=True)
        names = [name for field, name in fields if getattr(self, field) is not UNSET]
        if len(names) != 1:
            message = f"'{path}' must have exactly one of {', '.join(self.__struct_encode_fields__)}."
            raise invalid(path, message)
        return names[0]


class _Media(OneOf, frozen=True, kw_only=True):
    """The members that are not text. They are listed so that a refusal can name them."""

    image: Any = UNSET
    document: Any = UNSET
    video: Any = UNSET
    audio: Any = UNSET
    search_result: Any = UNSET

    def refusal(self, path: str) -> ApiError:
        return not_text(f"{path}.{self.member(path)}", self.member(path))


class ResultBlock(_Media, frozen=True, kw_only=True):
    text: str | UnsetType = UNSET
    json: Any = UNSET

    def content(self, path: str) -> str:
        match self.member(path):
            case "text":
                return str(self.text)
            case "json":
                return json.dumps(self.json, ensure_ascii=False)
        raise self.refusal(path)


class ToolUse(Struct, frozen=True, rename="camel"):
    tool_use_id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, frozen=True, rename="camel"):
    tool_use_id: str
    content: list[ResultBlock]
    status: Literal["success", "error"] | None = None


class ReasoningText(Struct, frozen=True):
    text: str


class ReasoningContent(Struct, frozen=True, rename="camel"):
    reasoning_text: ReasoningText | None = None  # or it is another provider's, which only it can read


class ContentBlock(_Media, frozen=True, kw_only=True):
    text: str | UnsetType = UNSET
    tool_use: ToolUse | UnsetType = UNSET
    tool_result: ToolResult | UnsetType = UNSET
    reasoning_content: ReasoningContent | UnsetType = UNSET
    cache_point: CachePoint | UnsetType = UNSET
    guard_content: Any = UNSET
    citations_content: Any = UNSET

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        at = f"{path}.{self.member(path)}"
        match self:
            case ContentBlock(text=str(text)):
                builder.add_text(text)
            case ContentBlock(cache_point=CachePoint() as point):
                point.mark(builder, path)
            case ContentBlock(tool_use=ToolUse() as call):
                builder.add_call(call.tool_use_id, call.name, call.input, at)
            case ContentBlock(tool_result=ToolResult() as result):
                builder.begin_result(result.tool_use_id, failed=result.status == "error")
                for number, block in enumerate(result.content):
                    builder.add_text(block.content(f"{at}.content[{number}]"))
                builder.end_result()
            case ContentBlock(reasoning_content=ReasoningContent(reasoning)):
                builder.add_reasoning(reasoning.text if reasoning else "", at)
            case _:
                raise self.refusal(path)
