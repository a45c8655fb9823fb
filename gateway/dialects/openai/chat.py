"""A body of `/v1/chat/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from saltgate.engine.sampling_params import MAX_TOP_LOGPROBS
from saltgate.engine.text.chat import JsonAnswer
from saltgate.gateway.dialects.anthropic.content import CacheControl
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import MAX_MESSAGES, required
from saltgate.gateway.dialects.openai.caching import (
    PREWARM_PARAM,
    Markable,
    PromptCacheBreakpoint,
    PromptCacheOptions,
    allowing_no_tokens,
)
from saltgate.gateway.dialects.openai.chat_choices import ChatChoices
from saltgate.gateway.dialects.openai.fields import GenerationFields
from saltgate.gateway.dialects.openai.freeform import arguments_for
from saltgate.gateway.dialects.openai.images import ImageUrl, detail_of
from saltgate.gateway.dialects.openai.tools import (
    JsonSchema,
    ToolChoiceField,
    ToolDefinition,
    tool_choice_of,
)
from saltgate.gateway.dialects.tiers import WANTED_TIERS
from saltgate.gateway.errors import invalid, unsupported
from saltgate.gateway.images import SentImage
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation


class ContentPart(Markable, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(("text", "refusal", "image_url"))

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        if self.type == "image_url":
            given, at = ImageUrl.of(self.image_url), f"{path}.image_url"
            detail = detail_of(given.detail, f"{at}.detail", builder.omissions)
            builder.add_image(SentImage.of(given.url, self.type, at, detail))
        elif self.type in self.TYPES:
            builder.add_text(required(getattr(self, self.type), f"{path}.{self.type}"))
        else:
            builder.add_unshown(self.type, f"{path}.type")


class CalledFunction(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(Struct, frozen=True):
    name: str
    input: str


class ChatToolCall(Markable, frozen=True):
    id: str
    index: int | None = None
    type: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        if self.type == "custom":
            custom = required(self.custom, f"{path}.custom")
            builder.add_call(self.id, custom.name, arguments_for(custom.input), path)
        elif self.function or self.type in (None, "function"):
            function = required(self.function, f"{path}.function")
            builder.add_call(self.id, function.name, function.arguments or {}, path)
        else:
            builder.add_unshown(str(self.type), f"{path}.type")


class ChatMessage(Markable, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class ChatTool(Markable, frozen=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(("function", "custom"))

    type: str = "function"
    function: ToolDefinition | None = None
    custom: ToolDefinition | None = None

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        if self.type in self.TYPES:
            definition = required(getattr(self, self.type), at := f"{path}.{self.type}")
            definition.add_to(builder, at, is_custom=self.type == "custom")
        else:
            builder.tools.skip(self.type, path)


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # as llama.cpp and Fireworks take it, with `json_object`

    def answer(self) -> JsonAnswer | None:
        if self.type == "json_schema":
            path = "response_format.json_schema"
            return required(self.json_schema, path).answer(path)
        param = "response_format" if self.schema is None else "response_format.schema"
        return JsonAnswer(self.schema, param) if self.type == "json_object" else None


class ChatCall(GenerationFields, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[ChatTool] = field(default_factory=list)
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @classmethod
    def prepared(cls, body: Mapping[str, Any]) -> Mapping[str, Any]:
        return allowing_no_tokens(body, "max_tokens", "max_completion_tokens")

    def choices(self) -> ChatChoices:
        custom_tools = {str(tool.custom.name) for tool in self.tools if tool.type == "custom" and tool.custom}
        return ChatChoices(logprobs=self.logprobs, custom_tools=custom_tools)

    def to_request(self) -> InferenceRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        sampling = self.choices_sampling(logprobs=self.top_logprobs if self.logprobs else None)
        options = self.prompt_cache_options
        return InferenceRequest(
            route="/v1/chat/completions",
            model=self.model,
            prompts=[self._conversation()],
            sampling=self.prewarming(PREWARM_PARAM, self.n) if options.prewarm else sampling,
            caching=options.neutral(self),
            tier=WANTED_TIERS[self.service_tier],
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def _conversation(self) -> Conversation:
        builder, options = ConversationBuilder(self.omissions), self.prompt_cache_options
        for index, tool in enumerate(self.tools):
            tool.add_to(builder, f"tools[{index}]")
            options.mark(builder, tool, f"tools[{index}]")
        for index, message in enumerate(self.messages):
            self._add_message(builder, message, f"messages[{index}]")
        options.mark_request(builder, self)
        return builder.finish(
            ("messages", "tool_choice"),
            tool_choice_of(self.tool_choice, parallel=self.parallel_tool_calls),
            self.response_format.answer(),
            self.reasoning_settings(),
        )

    def _add_message(self, builder: ConversationBuilder, message: ChatMessage, path: str) -> None:
        _check_message(message, path)
        options = self.prompt_cache_options
        builder.begin_turn(message.role, message.name)
        if message.role == "tool":
            builder.begin_result(required(message.tool_call_id, f"{path}.tool_call_id"))
        if reasoning := message.reasoning_content or message.reasoning:
            builder.add_reasoning(reasoning, f"{path}.reasoning_content")
        if isinstance(message.content, list) and message.content:
            for number, part in enumerate(message.content):
                part.add_to(builder, at := f"{path}.content[{number}]")
                options.mark(builder, part, at)
        elif message.content or not message.tool_calls:
            builder.add_text(str(message.content or ""))
        if message.audio:
            builder.add_unshown("audio", f"{path}.audio")
        for number, call in enumerate(message.tool_calls or ()):
            call.add_to(builder, at := f"{path}.tool_calls[{number}]")
            options.mark(builder, call, at)
        options.mark(builder, message, path)


def _check_message(message: ChatMessage, path: str) -> None:
    if message.role == "function":
        raise unsupported(f"{path}.role", f"The role 'function' at '{path}.role' (use 'tool')")
    if message.function_call:
        raise unsupported(f"{path}.function_call", f"'{path}.function_call' (use 'tool_calls')")
    if message.role != "assistant":
        required(message.content, f"{path}.content")
