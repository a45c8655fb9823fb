"""A body of Converse."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from saltgate.billing.metering.attribution.names import Attribution
from saltgate.engine.text.chat import Effort, JsonAnswer, ToolChoice
from saltgate.gateway.dialects.anthropic.call import ModelFields
from saltgate.gateway.dialects.attribution import from_request_metadata
from saltgate.gateway.dialects.bedrock.content import UNKNOWN, CachePoint, ContentBlock, OneOf
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import MAX_MESSAGES, Body, StopStrings, TokenLimit, embedded_object
from saltgate.gateway.dialects.reasoning import EffortLevel, ReasoningSettings
from saltgate.gateway.dialects.tiers import WANTED_TIERS, TierName
from saltgate.gateway.errors import invalid
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation

_MODEL_FIELDS = "additionalModelRequestFields"
_SCHEMA_PARAM = "outputConfig.textFormat.structure.jsonSchema.schema"


class ConverseMessage(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock]


class InferenceConfig(Struct, frozen=True, rename="camel"):
    HAS_SETTINGS: ClassVar[bool] = True

    max_tokens: TokenLimit | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    stop_sequences: StopStrings | None = None


class InputSchema(Struct, frozen=True):
    json: dict[str, Any]


class ToolSpec(Struct, frozen=True, rename="camel"):
    name: str
    input_schema: InputSchema
    description: str | None = None
    strict: bool | None = None


class ConverseTool(OneOf, frozen=True, kw_only=True):
    tool_spec: ToolSpec | UnsetType = UNSET
    cache_point: CachePoint | UnsetType = UNSET
    system_tool: Any = UNSET

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        at = f"{path}.{(member := self.member(path))}"
        if isinstance(spec := self.tool_spec, ToolSpec):
            params = f"{at}.name", f"{at}.inputSchema.json"
            schema = spec.input_schema.json
            builder.tools.add(spec.name, spec.description, schema, strict=bool(spec.strict), params=params)
        elif isinstance(self.cache_point, CachePoint):
            self.cache_point.mark(builder, path)
        else:
            builder.tools.skip(member, path)


class NamedTool(Struct, frozen=True):
    name: str


class ConverseToolChoice(OneOf, frozen=True, kw_only=True):
    auto: dict[str, Any] | UnsetType = UNSET
    any: dict[str, Any] | UnsetType = UNSET
    tool: NamedTool | UnsetType = UNSET

    def neutral(self, path: str) -> ToolChoice:
        member = self.member(path)
        if isinstance(self.tool, NamedTool):
            return ToolChoice("required", [self.tool.name], parallel=False)
        if member == UNKNOWN:
            raise invalid(path, f"'{path}' must have exactly one of auto, any, tool.")
        return ToolChoice("required" if member == "any" else "auto")


class ToolConfig(Struct, frozen=True, rename="camel"):
    tools: list[ConverseTool] = []
    tool_choice: ConverseToolChoice | None = None


class SchemaText(Struct, frozen=True):
    schema: str
    description: str | None = None


class FormatStructure(Struct, frozen=True, rename="camel"):
    json_schema: SchemaText


class ConverseFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    structure: FormatStructure


class ConverseOutputConfig(Struct, frozen=True, rename="camel"):
    text_format: ConverseFormat | None = None
    effort: EffortLevel | None = None


class ServiceTier(Struct, frozen=True):
    type: TierName = "auto"


class ConverseCall(Body, frozen=True, kw_only=True, rename="camel"):
    messages: Annotated[list[ConverseMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: list[ContentBlock] = field(default_factory=list)
    inference_config: InferenceConfig = InferenceConfig()
    tool_config: ToolConfig = ToolConfig()
    output_config: ConverseOutputConfig = ConverseOutputConfig()
    service_tier: ServiceTier = ServiceTier()
    additional_model_request_fields: dict[str, Any] = field(default_factory=dict)
    request_metadata: Any = None

    @cached_property
    def model_fields(self) -> ModelFields:
        return ModelFields.parse(self.additional_model_request_fields, _MODEL_FIELDS, self.omissions)

    def to_request(self, route: str, model: str) -> InferenceRequest:
        fields, config = self.model_fields, self.inference_config
        shaping = {
            name: value for name in ("temperature", "top_p") if (value := getattr(config, name)) is not None
        }
        return InferenceRequest(
            route=route,
            model=model,
            prompts=[self.conversation()],
            sampling=fields.sampling(
                max_tokens=config.max_tokens, stop=config.stop_sequences or [], **shaping
            ),
            caching=fields.salted(),
            fits_context=True,
            tier=WANTED_TIERS[self.service_tier.type],
            attribution=self.attribution(),
            omissions=self.omissions,
        )

    def attribution(self) -> Attribution:
        of_the_model = self.model_fields.attribution()
        if self.request_metadata is None:
            return of_the_model
        self.omissions.add_recorded("requestMetadata", self.request_metadata)
        own = from_request_metadata(self.request_metadata, self.omissions)
        return Attribution(own.end_user or of_the_model.end_user, own.tags)

    def conversation(self) -> Conversation:
        builder, choice = ConversationBuilder(self.omissions), self.tool_config.tool_choice
        for index, tool in enumerate(self.tool_config.tools):
            tool.add_to(builder, f"toolConfig.tools[{index}]")
        turns = [
            (one.role, one.content, f"messages[{index}].content") for index, one in enumerate(self.messages)
        ]
        for role, blocks, path in [("system", self.system, "system"), *turns]:
            builder.begin_turn(role)
            for number, block in enumerate(blocks):
                block.add_to(builder, f"{path}[{number}]")
        return builder.finish(
            ("messages", "toolConfig.toolChoice"),
            choice.neutral("toolConfig.toolChoice") if choice else ToolChoice(),
            self._answer(),
            self._reasoning_settings(),
            may_continue=True,
        )

    def _reasoning_settings(self) -> ReasoningSettings:
        settings, level = self.model_fields.reasoning_settings(f"{_MODEL_FIELDS}."), self.output_config.effort
        return settings._replace(effort=Effort(level, "outputConfig.effort")) if level else settings

    def _answer(self) -> JsonAnswer | None:
        if not self.output_config.text_format:
            return self.model_fields.answer(f"{_MODEL_FIELDS}.")
        given = self.output_config.text_format.structure.json_schema
        schema = embedded_object(given.schema.encode(), _SCHEMA_PARAM)
        return JsonAnswer(schema, _SCHEMA_PARAM, description=given.description)


class InvokeInput(Struct, frozen=True):
    body: bytes


class CountedInput(OneOf, frozen=True, kw_only=True):
    converse: dict[str, Any] | UnsetType = UNSET
    invoke_model: InvokeInput | UnsetType = UNSET


class CountCall(Body, frozen=True, kw_only=True):
    input: CountedInput
