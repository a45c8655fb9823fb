"""The tools of Responses: functions, custom tools, namespaces of those, and a search that the client runs."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal, NamedTuple

from msgspec.structs import replace

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.anthropic.content import CacheControl
from saltgate.gateway.dialects.conversation import ConversationBuilder
from saltgate.gateway.dialects.fields import required
from saltgate.gateway.dialects.openai.caching import PromptCacheBreakpoint, PromptCacheOptions
from saltgate.gateway.dialects.openai.tools import TOOL_SEARCH, ToolDefinition, qualified_name
from saltgate.gateway.dialects.tool_set import origin_of_tool

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]

_CALL_KINDS: dict[str, CallKind] = {
    "function": "function_call",
    "custom": "custom_tool_call",
    TOOL_SEARCH: "tool_search_call",
}
_ECHOED_FIELDS = {
    "function": ("name", "description", "parameters", "strict"),
    "custom": ("name", "description", "format"),
    TOOL_SEARCH: ("description", "parameters", "execution"),
    "namespace": ("name",),
}


class ResponsesTool(ToolDefinition, frozen=True, kw_only=True, omit_defaults=True):
    TYPES: ClassVar[frozenset[str]] = frozenset(_ECHOED_FIELDS)

    type: str = "function"
    tools: "list[ResponsesTool] | None" = None
    execution: str | None = None
    defer_loading: bool | None = None
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None
    cache_control: CacheControl | None = None

    @property
    def is_offered(self) -> bool:
        return self.execution == "client" if self.type == TOOL_SEARCH else self.type in self.TYPES


class CalledTool(NamedTuple):
    """A tool as its client knows it."""

    kind: CallKind
    name: str
    namespace: str = ""

    def reference(self) -> Json:
        """The tool as `tool_choice` names it."""
        kind = "custom" if self.kind == "custom_tool_call" else "function"
        return {"type": kind, "name": self.name} | ({"namespace": self.namespace} if self.namespace else {})


class ToolNames:
    """Offers a request's tools to the model under one name each, and tells which tool such a name means."""

    def __init__(self, options: PromptCacheOptions) -> None:
        self._options = options
        self._called: dict[str, CalledTool] = {}

    def offer(
        self, builder: ConversationBuilder, tool: ResponsesTool, path: str, *, is_found: bool = False
    ) -> list[str]:
        """Adds a tool or a namespace's tools, and returns their names. One that `is_found` was input."""
        names = []
        for member, namespace, at in _members(tool, path):
            if not (member.is_offered and member.type in _CALL_KINDS):
                builder.tools.skip(member.type, at)
                continue
            name = TOOL_SEARCH if member.type == TOOL_SEARCH else required(member.name, f"{at}.name")
            names.append(qualified := qualified_name(namespace, name))
            origin = origin_of_tool(is_found=is_found, is_deferred=member.defer_loading)
            replace(member, name=qualified).add_to(
                builder, at, is_custom=member.type == "custom", origin=origin
            )
            self._called[qualified] = CalledTool(_CALL_KINDS[member.type], name, namespace)
            self._options.mark(builder, member, at)
        self._options.mark(builder, tool, path)
        return names

    def called(self, name: str) -> CalledTool:
        """An upstream's model may leave out the namespace, or make a name up."""
        if name in self._called:
            return self._called[name]
        alike = [tool for tool in self._called.values() if tool.name == name]
        return alike[0] if len(alike) == 1 else CalledTool("function_call", name)


def echoed(tools: Iterable[ResponsesTool] | None) -> list[Json]:
    """The tools that are offered, as a response repeats them."""
    return [
        {"type": tool.type}
        | {name: getattr(tool, name) for name in _ECHOED_FIELDS[tool.type]}
        | (
            {"description": tool.description or "", "tools": echoed(tool.tools)}
            if tool.type == "namespace"
            else {}
        )
        for tool in tools or ()
        if tool.is_offered
    ]


def _members(tool: ResponsesTool, path: str) -> Iterator[tuple[ResponsesTool, str, str]]:
    """Each tool in `tool`, with its namespace and its path. The first gets the namespace's description."""
    if tool.type != "namespace":
        yield tool, "", path
        return
    namespace = required(tool.name, f"{path}.name")
    for index, member in enumerate(required(tool.tools, f"{path}.tools")):
        if not index and tool.description:
            about = f"About the tools of {namespace}: {tool.description}"
            member = replace(member, description="\n\n".join(filter(None, [member.description, about])))
        yield member, namespace, f"{path}.tools[{index}]"
