"""Tools, `tool_choice` and JSON formats. Chat nests their fields under their type, and Responses does not."""

from typing import Any, Literal

from msgspec import Struct

from saltgate.engine.text.chat import Json, JsonAnswer, ToolChoice
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.openai.freeform import InputFormat
from saltgate.gateway.dialects.tool_set import ToolOrigin, not_a_function
from saltgate.gateway.errors import invalid, unsupported

ToolChoiceField = Literal["auto", "none", "required"] | dict[str, Any]

TOOL_SEARCH = "tool_search"

_DEFAULT_NAMESPACE = "functions"
_OWN_TYPES = (None, "function", "custom", "namespace", TOOL_SEARCH)


class ToolDefinition(Struct, frozen=True, kw_only=True):
    """A function, which has `parameters`, or a custom tool, which may have a `format`."""

    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None

    def add_to(
        self, builder: ConversationBuilder, path: str, *, is_custom: bool, origin: ToolOrigin = "listed"
    ) -> None:
        params = f"{path}.name", f"{path}.{'format' if is_custom else 'parameters'}"
        schema = (self.format or InputFormat()).schema(builder, params[1]) if is_custom else self.parameters
        name, strict = required(self.name, params[0]), is_custom or bool(self.strict)
        builder.tools.add(name, self.description, schema, strict=strict, params=params, origin=origin)


class JsonSchema(Struct, frozen=True, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def answer(self, path: str) -> JsonAnswer:
        param = f"{path}.schema"
        schema = required(self.schema, param)
        return JsonAnswer(
            schema, param, self.strict is not False, self.description, bool(self.strict), self.name
        )


def qualified_name(namespace: str | None, name: str) -> str:
    """The name by which a model knows a tool of a namespace, in the characters that every server allows."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def tool_choice_of(choice: ToolChoiceField, *, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, (), parallel)
    if choice.get("type") != "allowed_tools":
        return ToolChoice("required", [_name_in(choice)], parallel=False)
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            own = [tool for tool in tools if not _is_hosted(tool)]
            if mode == "auto" and not own:
                return ToolChoice("none")
            return ToolChoice(mode, [_name_in(tool) for tool in own or tools], parallel)
    raise invalid(
        "tool_choice", "'tool_choice' needs a 'mode' of auto or required, and at least one of 'tools'."
    )


def _is_hosted(reference: object) -> bool:
    return isinstance(reference, dict) and reference.get("type") not in _OWN_TYPES


def _name_in(reference: Json) -> str:
    match reference:
        case {"type": "namespace"}:
            raise unsupported("tool_choice", "A whole namespace in 'tool_choice' (name its tools)")
        case {"type": "tool_search"}:
            return TOOL_SEARCH
        case {"type": str(kind)} if _is_hosted(reference):
            raise not_a_function("tool_choice", kind)
        case {"name": str(name), "namespace": str(namespace)}:
            return qualified_name(namespace, name)
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise invalid("tool_choice", "'tool_choice' must be auto, none or required, or give a function's 'name'.")
