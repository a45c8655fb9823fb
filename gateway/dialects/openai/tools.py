"""Tools, `tool_choice` and JSON formats. Chat nests their fields under their type, and Responses does not."""

from typing import Any, Literal

from msgspec import Struct

from saltgate.engine.text.chat import Json, JsonAnswer, ToolChoice
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.unsupported import not_a_function
from saltgate.gateway.errors import invalid

ToolChoiceField = Literal["auto", "none", "required"] | dict[str, Any]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Struct, frozen=True, kw_only=True):
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def add_to(self, builder: ConversationBuilder, path: str) -> None:
        params = f"{path}.name", f"{path}.parameters"
        name = required(self.name, params[0])
        builder.add_tool(name, self.description, self.parameters, strict=bool(self.strict), params=params)


class JsonSchema(Struct, frozen=True, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def answer(self, path: str) -> JsonAnswer:
        param = f"{path}.schema"
        return JsonAnswer(required(self.schema, param), param, self.strict is not False, self.description)


def tool_choice_of(choice: ToolChoiceField, *, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, (), parallel)
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", [_name_in(choice)], parallel=False)
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return ToolChoice(mode, [_name_in(tool) for tool in tools], parallel)
    raise invalid(
        "tool_choice", "'tool_choice' needs a 'mode' of auto or required, and at least one of 'tools'."
    )


def thinking_of(effort: ReasoningEffort | None) -> bool | None:
    return None if effort is None else effort != "none"


def _name_in(reference: Json) -> str:
    match reference:
        case {"type": str(kind)} if kind != "function":
            raise not_a_function("tool_choice", kind)
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise invalid("tool_choice", "'tool_choice' must be auto, none or required, or give a function's 'name'.")
