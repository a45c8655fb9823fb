"""A body of `/v1/chat/completions`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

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
from saltgate.gateway.dialects.openai.fields import GenerationFields
from saltgate.gateway.dialects.openai.tools import (
    Function,
    JsonSchema,
    ReasoningEffort,
    ToolChoiceField,
    thinking_of,
    tool_choice_of,
)
from saltgate.gateway.dialects.tiers import WANTED_TIERS
from saltgate.gateway.dialects.unsupported import not_a_function, not_text
from saltgate.gateway.errors import invalid, unsupported
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation


class ContentPart(Markable, frozen=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def content(self, path: str) -> str:
        if self.type not in ("text", "refusal"):
            raise not_text(f"{path}.type", self.type)
        return required(self.text if self.type == "text" else self.refusal, f"{path}.{self.type}")


class CalledFunction(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Markable, frozen=True):
    id: str
    type: str | None = None
    function: CalledFunction | None = None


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
    type: str = "function"
    function: Function | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def answer(self) -> JsonAnswer | None:
        if self.type == "json_schema":
            path = "response_format.json_schema"
            return required(self.json_schema, path).answer(path)
        return JsonAnswer(None, "response_format") if self.type == "json_object" else None


class TemplateSwitches(Struct, frozen=True, forbid_unknown_fields=True):
    enable_thinking: bool | None = None


class ChatCall(GenerationFields, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[ChatTool] = field(default_factory=list)
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @classmethod
    def parse(cls, body: Mapping[str, Any], at: str = "") -> Self:
        return super().parse(allowing_no_tokens(body, "max_tokens", "max_completion_tokens"), at)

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
        )

    def _conversation(self) -> Conversation:
        builder, options = ConversationBuilder(), self.prompt_cache_options
        for index, tool in enumerate(self.tools):
            if tool.type != "function":
                raise not_a_function(f"tools[{index}].type", tool.type)
            required(tool.function, path := f"tools[{index}].function").add_to(builder, path)
            options.mark(builder, tool, f"tools[{index}]")
        for index, message in enumerate(self.messages):
            self._add_message(builder, message, f"messages[{index}]")
        options.mark_request(builder, self)
        switch = self.chat_template_kwargs.enable_thinking
        return builder.finish(
            ("messages", "tool_choice"),
            tool_choice_of(self.tool_choice, parallel=self.parallel_tool_calls),
            self.response_format.answer(),
            thinking=thinking_of(self.reasoning_effort) if switch is None else switch,
        )

    def _add_message(self, builder: ConversationBuilder, message: ChatMessage, path: str) -> None:
        _refuse_what_is_not_offered(message, path)
        options = self.prompt_cache_options
        builder.begin_turn(message.role, message.name)
        if message.role == "tool":
            builder.begin_result(required(message.tool_call_id, f"{path}.tool_call_id"))
        if reasoning := message.reasoning_content or message.reasoning:
            builder.add_reasoning(reasoning, f"{path}.reasoning_content")
        if isinstance(message.content, list) and message.content:
            for number, part in enumerate(message.content):
                builder.add_text(part.content(f"{path}.content[{number}]"))
                options.mark(builder, part, f"{path}.content[{number}]")
        else:
            builder.add_text(message.content if isinstance(message.content, str) else "")
        for number, call in enumerate(message.tool_calls or ()):
            call_path = f"{path}.tool_calls[{number}]"
            if call.type not in (None, "function"):
                raise not_a_function(f"{call_path}.type", call.type)
            function = required(call.function, f"{call_path}.function")
            builder.add_call(call.id, function.name, function.arguments or {}, call_path)
            options.mark(builder, call, call_path)
        options.mark(builder, message, path)


def _refuse_what_is_not_offered(message: ChatMessage, path: str) -> None:
    if message.role == "function":
        raise unsupported(f"{path}.role", f"The role 'function' at '{path}.role' (use 'tool')")
    if message.function_call:
        raise unsupported(f"{path}.function_call", f"'{path}.function_call' (use 'tool_calls')")
    if message.audio:
        raise not_text(f"{path}.audio", "audio")
    if message.role != "assistant":
        required(message.content, f"{path}.content")
