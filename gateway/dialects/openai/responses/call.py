"""A body of `/v1/responses`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from saltgate.engine.text.chat import JsonAnswer, ToolChoice
from saltgate.gateway.dialects.anthropic.content import CacheControl
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import MAX_MESSAGES, TokenLimit
from saltgate.gateway.dialects.openai.caching import (
    PREWARM_PARAM,
    PromptCacheBreakpoint,
    PromptCacheOptions,
    allowing_no_tokens,
)
from saltgate.gateway.dialects.openai.freeform import arguments_for
from saltgate.gateway.dialects.openai.responses.items import (
    CALL_KINDS,
    RESULT_KINDS,
    InputItem,
    InputPart,
    Item,
)
from saltgate.gateway.dialects.openai.responses.tools import ResponsesTool, ToolNames
from saltgate.gateway.dialects.openai.tools import (
    JsonSchema,
    ToolChoiceField,
    qualified_name,
    tool_choice_of,
)
from saltgate.gateway.dialects.reasoning import ReasoningFields
from saltgate.gateway.dialects.tiers import WANTED_TIERS, TierName
from saltgate.gateway.errors import unsupported
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class TextFormat(JsonSchema, frozen=True, kw_only=True):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Struct, frozen=True):
    format: TextFormat | None = None


class ResponsesCacheOptions(PromptCacheOptions, frozen=True):
    comparison_response_id: str | None = None


class Earlier(NamedTuple):
    """What a request takes from stored responses: the items before its own, and those that it refers to."""

    items: list[Item]
    referred: dict[str, Item]


class ResponsesCall(ReasoningFields, frozen=True, kw_only=True):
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
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: ResponsesCacheOptions = ResponsesCacheOptions()
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @classmethod
    def prepared(cls, body: Mapping[str, Any]) -> Mapping[str, Any]:
        return allowing_no_tokens(body, "max_output_tokens")

    @cached_property
    def tool_names(self) -> ToolNames:
        """Filled in by `conversation`, since earlier items can bring tools too."""
        return ToolNames(self.prompt_cache_options)

    @property
    def inputs(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def neutral_tool_choice(self) -> ToolChoice:
        return tool_choice_of(self.tool_choice, parallel=self.parallel_tool_calls)

    def to_request(self, conversation: Conversation) -> InferenceRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "'include' with logprobs (Chat has them)")
        if self.include:
            self.omissions.add("include", "A response here has nothing more to include.")
        sampling = self.sampling(max_tokens=self.max_output_tokens)
        return InferenceRequest(
            route="/v1/responses",
            model=self.model,
            prompts=[conversation],
            sampling=self.prewarming(PREWARM_PARAM) if self.prompt_cache_options.prewarm else sampling,
            caching=self.prompt_cache_options.neutral(self),
            tier=WANTED_TIERS[self.service_tier],
            may_truncate=self.truncation == "auto",
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def conversation(self, earlier: Earlier) -> tuple[Conversation, list[Item]]:
        """The conversation and all its items. Earlier instructions and markers do not carry over."""
        builder, options = ConversationBuilder(self.omissions), self.prompt_cache_options
        for index, tool in enumerate(self.tools):
            self.tool_names.offer(builder, tool, f"tools[{index}]")
        if self.instructions:
            builder.begin_turn("system")
            builder.add_text(self.instructions)
        items: list[Item] = []
        for stored in earlier.items:
            self._add_item(builder, items, stored, InputItem(), "previous_response_id")
        for index, given in enumerate(self.inputs):
            path = f"input[{index}]"
            if item := given.item(path) if given.referred_id is None else earlier.referred[given.referred_id]:
                self._add_item(builder, items, item, given, path)
            elif str(given.type).startswith("input_"):  # a part outside any message
                builder.begin_turn("user")
                builder.add_unshown(str(given.type), f"{path}.type")
            else:
                self.omissions.add(
                    path, f"An item of type {str(given.type)[:50]!r} is not shown to the model."
                )
            options.mark(builder, given, path)
        options.mark_request(builder, self)
        choice, params = self.neutral_tool_choice, ("input", "tool_choice")
        return builder.finish(params, choice, self._answer(), self.reasoning_settings()), items

    def _add_item(
        self, builder: ConversationBuilder, items: list[Item], item: Item, given: InputItem, path: str
    ) -> None:
        _begin(builder, item, after_reasoning=bool(items) and items[-1].kind == "reasoning")
        items.append(item)
        if item.kind in CALL_KINDS:
            arguments = arguments_for(item.text) if item.kind == "custom_tool_call" else item.text
            builder.add_call(item.call_id, qualified_name(item.namespace, item.name), arguments, path)
        elif item.kind == "reasoning":
            if item.text:  # or it is another provider's, which only it can read
                builder.add_reasoning(item.text, path)
        else:
            self._add_texts(builder, item, given, path)
        for index, tool in enumerate(item.tools):
            for name in self.tool_names.offer(builder, tool, at := f"{path}.tools[{index}]", is_found=True):
                builder.load_tool(name, at)

    def _add_texts(self, builder: ConversationBuilder, item: Item, given: InputItem, path: str) -> None:
        """Adds an item's texts and images. One that was stored has no `given` parts."""
        name, parts = given.parts
        for number, text in enumerate(item.texts):
            part, at = parts[number] if number < len(parts) else InputPart(), f"{path}.{name}[{number}]"
            if image := item.images.get(number):
                builder.add_image(image.sent(at if parts else path, self.omissions))
            elif part.type in part.TYPES:
                builder.add_text(text)
            else:
                builder.add_unshown(part.type, f"{at}.type")
            self.prompt_cache_options.mark(builder, part, at)

    def _answer(self) -> JsonAnswer | None:
        match self.text.format:
            case TextFormat(type="json_schema") as schema:
                return schema.answer("text.format")
            case TextFormat(type="json_object"):
                return JsonAnswer(None, "text.format")
        return None


def _begin(builder: ConversationBuilder, item: Item, *, after_reasoning: bool) -> None:
    """Begins the item's message. The assistant's reasoning, text and calls are items of one turn."""
    if item.kind in RESULT_KINDS:
        builder.begin_result(item.call_id)
    elif item.kind in CALL_KINDS:
        if builder.last_role != "assistant":
            builder.begin_turn("assistant")
    elif item.kind in ("reasoning", "assistant"):
        if not after_reasoning:
            builder.begin_turn("assistant")
    else:
        builder.begin_turn("system" if item.kind == "additional_tools" else item.kind)
