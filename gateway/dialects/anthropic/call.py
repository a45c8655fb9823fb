"""A body of `/v1/messages`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from saltgate.billing.metering.attribution.names import Attribution
from saltgate.engine.sampling_params import LARGEST_COUNT
from saltgate.engine.text.chat import Effort, JsonAnswer, ToolChoice
from saltgate.gateway.dialects.anthropic.content import (
    AnthropicTool,
    CacheControl,
    Content,
    add_system,
    add_turn,
    mark,
)
from saltgate.gateway.dialects.attribution import end_user_in_metadata
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import MAX_MESSAGES, StopStrings, required
from saltgate.gateway.dialects.reasoning import EffortLevel, ReasoningFields, ReasoningSettings
from saltgate.gateway.dialects.tiers import WANTED_TIERS, TierName
from saltgate.gateway.errors import invalid
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import CacheOptions, Conversation


class AnthropicMessage(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None


class AnthropicToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def neutral(self) -> ToolChoice:
        if self.type == "tool" or (self.type is None and self.name):
            return ToolChoice("required", [required(self.name, "tool_choice.name")], parallel=False)
        mode: Literal["auto", "none", "required"] = "required" if self.type == "any" else self.type or "auto"
        return ToolChoice(mode, (), not self.disable_parallel_tool_use)


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    format: OutputFormat | None = None
    effort: EffortLevel | None = None


class Diagnostics(Struct, frozen=True):
    previous_message_id: str | None = None


class ModelFields(ReasoningFields, frozen=True, kw_only=True):
    """The fields of Messages that Converse takes too, in `additionalModelRequestFields`."""

    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Any = None

    def attribution(self) -> Attribution:
        shared = super().attribution()
        if self.metadata is None:
            return shared
        self.omissions.add_recorded("metadata", self.metadata)
        return Attribution(end_user_in_metadata(self.metadata, self.omissions) or shared.end_user)

    def reasoning_settings(self, at: str = "") -> ReasoningSettings:
        """Anthropic's effort does not turn reasoning on."""
        settings, level = super().reasoning_settings(), self.output_config.effort
        return settings._replace(effort=Effort(level, f"{at}output_config.effort")) if level else settings

    def answer(self, at: str = "") -> JsonAnswer | None:
        if self.output_config.format:
            return JsonAnswer(self.output_config.format.schema, f"{at}output_config.format.schema")
        return (
            JsonAnswer(self.output_format.schema, f"{at}output_format.schema") if self.output_format else None
        )


class MessagesPrompt(ModelFields, frozen=True, kw_only=True):
    """All that decides the prompt, and so the body of `/v1/messages/count_tokens`."""

    model: str
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = field(default_factory=list)
    tools: list[AnthropicTool] = field(default_factory=list)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    cache_control: CacheControl | None = None
    service_tier: TierName = "auto"
    max_tokens: Annotated[int, Meta(ge=0, le=LARGEST_COUNT)] | None = None
    stop_sequences: StopStrings = field(default_factory=list)

    def conversation(self) -> Conversation:
        builder = ConversationBuilder(self.omissions)
        for index, tool in enumerate(self.tools):
            tool.add_to(builder, f"tools[{index}]")
        add_system(builder, self.system, "system")
        for index, message in enumerate(self.messages):
            path = f"messages[{index}].content"
            if message.role == "system":
                add_system(builder, message.content or [], path)
            else:
                add_turn(builder, message.role, required(message.content, path), path)
        mark(builder, self.cache_control, "")
        return builder.finish(
            ("messages", "tool_choice"),
            self.tool_choice.neutral(),
            self.answer(),
            self.reasoning_settings(),
            may_continue=True,
        )


class MessagesCall(MessagesPrompt, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]
    stream: bool = False
    diagnostics: Diagnostics = Diagnostics()

    def to_request(self, route: str) -> InferenceRequest:
        conversation = self.conversation()
        if self.max_tokens:
            sampling = self.sampling(max_tokens=self.max_tokens, stop=self.stop_sequences)
        else:
            self._check_prewarm(conversation)
            sampling = self.prewarming("max_tokens")
        prewarm = None if self.max_tokens else "max_tokens"
        return InferenceRequest(
            route=route,
            model=self.model,
            prompts=[conversation],
            sampling=sampling,
            caching=CacheOptions(salt=self.cache_salt, key=self.prompt_cache_key, prewarm=prewarm),
            fits_context=True,
            tier=WANTED_TIERS[self.service_tier],
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def _check_prewarm(self, conversation: Conversation) -> None:
        for asks_for_output, what in (
            (self.stream, "a stream"),
            (self.thinking and self.thinking.type == "enabled", "enabled thinking"),
            (conversation.answer, "an output format"),
            (conversation.tool_choice.mode == "required", "a forced tool"),
        ):
            if asks_for_output:
                message = f"'max_tokens' of 0 generates nothing, so it cannot go with {what}."
                raise invalid("max_tokens", message)
