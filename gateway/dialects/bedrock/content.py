"""The content blocks of a request. A block has one member, whose name is its type."""

import json
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.errors import invalid
from saltgate.gateway.images import SentImage

UNKNOWN = "unknown"

_USUAL_TTL = "5m"


class CachePoint(Struct, frozen=True):
    type: Literal["default"] = "default"
    ttl: str | None = None

    def mark(self, builder: ConversationBuilder, path: str) -> None:
        builder.mark(_USUAL_TTL if self.ttl is None else self.ttl, f"{path}.cachePoint")


class OneOf(Struct, frozen=True, kw_only=True, rename="camel"):
    def member(self, path: str) -> str:
        """The name of the one member that is set, or `UNKNOWN` if it is none of ours."""
        fields = zip(self.__struct_fields__, self.__struct_encode_fields__, strict=True)
        names = [name for field, name in fields if getattr(self, field) is not UNSET]
        if len(names) > 1:
            message = f"'{path}' must have exactly one of {', '.join(self.__struct_encode_fields__)}."
            raise invalid(path, message)
        return names[0] if names else UNKNOWN


class _Text(Struct, frozen=True):
    text: str | None = None


class DocumentSource(_Text, frozen=True):
    content: list[_Text] = []


class Document(Struct, frozen=True):
    name: str | None = None
    format: str | None = None
    context: str | None = None
    source: DocumentSource = DocumentSource()


class ImageSource(Struct, frozen=True, rename="camel"):
    bytes: str | None = None
    s3_location: Any = None


class ImageBlock(Struct, frozen=True):
    format: str | None = None
    source: ImageSource = ImageSource()

    def sent(self, param: str) -> SentImage:
        if self.source.s3_location:
            return SentImage.elsewhere("image", param)
        return SentImage.of(self.source.bytes, "image", param)


class Passages(Struct, frozen=True):
    """A search result, or a reply's text that has citations."""

    title: str | None = None
    source: str | None = None
    content: list[_Text] = []


class _Content(OneOf, frozen=True, kw_only=True):
    """The members that a message and a tool's result share. Video and audio are here to be named."""

    text: str | UnsetType = UNSET
    document: Document | UnsetType = UNSET
    search_result: Passages | UnsetType = UNSET
    citations_content: Passages | UnsetType = UNSET
    image: ImageBlock | UnsetType = UNSET
    video: Any = UNSET
    audio: Any = UNSET

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        member = self.member(path)
        if isinstance(self.image, ImageBlock):
            builder.add_image(self.image.sent(f"{path}.image"))
        elif texts := [text for text in self._texts() if text is not None]:
            for text in texts:
                builder.add_text(text)
        else:
            builder.add_unshown(member, path if member == UNKNOWN else f"{path}.{member}")

    def _texts(self) -> list[str | None]:
        match self.document or self.search_result or self.citations_content:
            case Document(name, _, context, source) if source.text or source.content:
                return [name, context, source.text, *(one.text for one in source.content)]
            case Passages(title, origin, content):
                return [title, origin, *(one.text for one in content)]
        return [self.text] if isinstance(self.text, str) else []


class ResultBlock(_Content, frozen=True, kw_only=True):
    json: Any = UNSET

    def _texts(self) -> list[str | None]:
        return super()._texts() if self.json is UNSET else [json.dumps(self.json, ensure_ascii=False)]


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
    signature: str | None = None


class ReasoningContent(Struct, frozen=True, rename="camel"):
    reasoning_text: ReasoningText | None = None  # or it is another provider's, which only it can read


class ContentBlock(_Content, frozen=True, kw_only=True):
    tool_use: ToolUse | UnsetType = UNSET
    tool_result: ToolResult | UnsetType = UNSET
    reasoning_content: ReasoningContent | UnsetType = UNSET
    cache_point: CachePoint | UnsetType = UNSET
    guard_content: Any = UNSET

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        at = f"{path}.{self.member(path)}"
        match self:
            case ContentBlock(guard_content={"text": {"text": str(text)}}):
                builder.omissions.add(at, "There are no guardrails here, so it is shown as any other text.")
                builder.add_text(text)
            case ContentBlock(cache_point=CachePoint() as point):
                point.mark(builder, path)
            case ContentBlock(tool_use=ToolUse() as call):
                builder.add_call(call.tool_use_id, call.name, call.input, at)
            case ContentBlock(tool_result=ToolResult() as result):
                builder.begin_result(result.tool_use_id, failed=result.status == "error")
                for number, block in enumerate(result.content):
                    block.add_to(builder, f"{at}.content[{number}]")
                builder.end_result()
            case ContentBlock(reasoning_content=ReasoningContent(reasoning)):
                builder.add_reasoning(reasoning.text if reasoning else "", at)
            case _:
                super().add_to(builder, path)
