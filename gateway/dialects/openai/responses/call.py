"""A body of `/v1/responses`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from msgspec import Meta, Struct, field

from saltgate.engine.text.chat import JsonAnswer, ToolChoice
from saltgate.gateway.dialects.anthropic.content import CacheControl
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import MAX_MESSAGES, SamplingFields, TokenLimit
from saltgate.gateway.dialects.openai.caching import (
    PREWARM_PARAM,
    PromptCacheBreakpoint,
    PromptCacheOptions,
    allowing_no_tokens,
)
from saltgate.gateway.dialects.openai.responses.items import InputItem, Item
from saltgate.gateway.dialects.openai.tools import (
    Function,
    JsonSchema,
    ReasoningEffort,
    ToolChoiceField,
    thinking_of,
    tool_choice_of,
)
from saltgate.gateway.dialects.tiers import WANTED_TIERS, TierName
from saltgate.gateway.dialects.unsupported import not_a_function
from saltgate.gateway.errors import unsupported
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ResponsesTool(Function, frozen=True, kw_only=True):
    type: str = "function"
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None


class TextFormat(JsonSchema, frozen=True, kw_only=True):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Struct, frozen=True):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct, frozen=True):
    effort: ReasoningEffort | None = None


class ResponsesCacheOptions(PromptCacheOptions, frozen=True, forbid_unknown_fields=True):
    comparison_response_id: str | None = None


class Earlier(NamedTuple):
    """What a request takes from stored responses: the items before its own, and those that it refers to."""

    items: list[Item]
    referred: dict[str, Item]


class ResponsesCall(SamplingFields, frozen=True, kw_only=True):
    model: str
    input: str | Annotated[list[InputItem], Meta(max_length=MAX_MESSAGES)] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    service_tier: TierName = "auto"
    metadata: Metadata = field(default_factory=dict)
    include: list[str] = field(default_factory=list)
    max_output_tokens: TokenLimit | None = None
    tools: list[ResponsesTool] = field(default_factory=list)
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    prompt_cache_options: ResponsesCacheOptions = ResponsesCacheOptions()
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @classmethod
    def parse(cls, body: Mapping[str, Any], at: str = "") -> Self:
        call = super().parse(allowing_no_tokens(body, "max_output_tokens"), at)
        if call.text.verbosity not in (None, "medium"):
            raise unsupported("text.verbosity")
        if "message.output_text.logprobs" in call.include:
            raise unsupported("include", "'include' with logprobs (Chat has them)")
        return call

    @property
    def inputs(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def neutral_tool_choice(self) -> ToolChoice:
        return tool_choice_of(self.tool_choice, parallel=self.parallel_tool_calls)

    def to_request(self, conversation: Conversation) -> InferenceRequest:
        sampling = self.sampling(max_tokens=self.max_output_tokens)
        return InferenceRequest(
            route="/v1/responses",
            model=self.model,
            prompts=[conversation],
            sampling=self.prewarming(PREWARM_PARAM) if self.prompt_cache_options.prewarm else sampling,
            caching=self.prompt_cache_options.neutral(self),
            tier=WANTED_TIERS[self.service_tier],
        )

    def conversation(self, earlier: Earlier) -> tuple[Conversation, list[Item]]:
        """The conversation and all its items. Earlier instructions and markers do not carry over."""
        builder, options = ConversationBuilder(), self.prompt_cache_options
        for index, tool in enumerate(self.tools):
            if tool.type != "function":
                raise not_a_function(f"tools[{index}].type", tool.type)
            tool.add_to(builder, f"tools[{index}]")
            options.mark(builder, tool, f"tools[{index}]")
        if self.instructions:
            builder.begin_turn("system")
            builder.add_text(self.instructions)
        items: list[Item] = []
        for item in earlier.items:
            self._add_item(builder, items, item, InputItem(), "previous_response_id")
        for index, given in enumerate(self.inputs):
            path = f"input[{index}]"
            item = given.item(path) if given.referred_id is None else earlier.referred[given.referred_id]
            self._add_item(builder, items, item, given, path)
        options.mark_request(builder, self)
        thinking = thinking_of(self.reasoning.effort)
        params = "input", "tool_choice"
        return builder.finish(params, self.neutral_tool_choice, self._answer(), thinking=thinking), items

    def _add_item(
        self, builder: ConversationBuilder, items: list[Item], item: Item, given: InputItem, path: str
    ) -> None:
        """Adds an item. The assistant's reasoning, text and calls are separate items, but one turn."""
        after_reasoning = bool(items) and items[-1].kind == "reasoning"
        items.append(item)
        if item.kind == "function_call_output":
            builder.begin_result(item.call_id)
        elif item.kind == "function_call":
            if builder.last_role != "assistant":
                builder.begin_turn("assistant")
        elif not (after_reasoning and item.kind in ("reasoning", "assistant")):
            builder.begin_turn("assistant" if item.kind == "reasoning" else item.kind)

        if item.kind == "function_call":
            builder.add_call(item.call_id, item.name, "".join(item.texts), path)
        elif item.kind == "reasoning":
            builder.add_reasoning("\n".join(item.texts), path)
        else:
            name, parts = given.parts
            for number, text in enumerate(item.texts):
                builder.add_text(text)
                if number < len(parts):
                    self.prompt_cache_options.mark(builder, parts[number], f"{path}.{name}[{number}]")
        self.prompt_cache_options.mark(builder, given, path)

    def _answer(self) -> JsonAnswer | None:
        match self.text.format:
            case TextFormat(type="json_schema") as schema:
                return schema.answer("text.format")
            case TextFormat(type="json_object"):
                return JsonAnswer(None, "text.format")
        return None
