"""Builds the neutral conversation. All dialects go through it, so equal conversations make equal prompts."""

import re

from saltgate.engine.text.chat import Json, JsonAnswer, Tool, ToolChoice
from saltgate.engine.text.positions import ToolPosition
from saltgate.gateway.dialects.fields import MAX_MESSAGES
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.http.bodies import parse_object
from saltgate.gateway.prompts import (
    CacheMarker,
    CallPart,
    Conversation,
    ConversationMessage,
    MessagePart,
    PartPosition,
    ReasoningPart,
    TextPart,
)

MAX_TOOLS = 1024

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


class ConversationBuilder:
    """Takes the tools first, then the turns. A turn becomes a message once something is added to it."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._messages: list[ConversationMessage] = []
        self._turn: tuple[str, str | None] = "", None  # its role and name
        self._open: ConversationMessage | None = None
        self._marked_parts = 0  # of the last message, those that a marker would cover
        self._called: dict[str, str] = {}  # each call's tool, by the call's id
        self._markers: dict[PartPosition | ToolPosition | None, CacheMarker] = {}

    @property
    def last_role(self) -> str | None:
        return self._messages[-1].role if self._messages else None

    @property
    def has_markers(self) -> bool:
        return bool(self._markers)

    def add_tool(
        self,
        name: str,
        description: str | None,
        schema: Json | None,
        *,
        strict: bool,
        params: tuple[str, str],
    ) -> None:
        """Adds a tool. `params` are the fields that its name and its schema came from."""
        name_param, schema_param = params
        if not _TOOL_NAME.fullmatch(name):
            raise invalid(name_param, f"'{name_param}' takes 1 to 128 letters, digits and _ . : / -.")
        if name in self._tools:
            raise invalid(name_param, f"'{name_param}' is {name!r}, and so is the name of an earlier tool.")
        if len(self._tools) == MAX_TOOLS:
            raise invalid(name_param, f"A request may have at most {MAX_TOOLS:,} tools.")
        if schema and schema.get("type", "object") != "object":
            raise invalid(schema_param, f"'{schema_param}' must be a schema of the type 'object'.")
        self._tools[name] = Tool(name, description, schema or _NO_PARAMETERS, strict, schema_param)

    def begin_turn(self, role: str, name: str | None = None) -> None:
        self._turn, self._open = ("system" if role == "developer" else role, name or None), None

    def add_text(self, text: str) -> None:
        self._add(TextPart(text))

    def add_reasoning(self, text: str, param: str) -> None:
        self._check_is_assistant(param)
        self._add(ReasoningPart(text))

    def add_call(self, call_id: str, name: str, arguments: Json | str, param: str) -> None:
        self._check_is_assistant(param)
        self._add(CallPart(call_id, name, _parsed(arguments) if isinstance(arguments, str) else arguments))
        self._called[call_id] = name

    def begin_result(self, call_id: str, *, failed: bool = False) -> None:
        """Begins a tool's result, which is a message of its own. Its texts follow, and then `end_result`."""
        self._begin(ConversationMessage("tool", self._called.get(call_id), call_id))
        if failed:
            self.add_text("Error:")  # templates have no field for it

    def end_result(self) -> None:
        self._open = None

    def mark(self, ttl: str, param: str) -> None:
        """Puts a cache marker after all that was added. Two markers in one position are one."""
        position: PartPosition | ToolPosition = ToolPosition(len(self._tools))
        if self._messages:
            position = PartPosition(len(self._messages) - 1, self._marked_parts)
        if (first := self._markers.setdefault(position, CacheMarker(position, ttl, param))).ttl != ttl:
            message = f"'{param}' and '{first.param}' mark one place, with different TTLs."
            raise invalid(param, f"{message} They are {ttl[:20]} and {first.ttl[:20]}; keep one.")

    def mark_whole_prompt(self, ttl: str, param: str) -> None:
        self._markers[None] = CacheMarker(None, ttl, param)

    def finish(
        self,
        params: tuple[str, str],
        tool_choice: ToolChoice,
        answer: JsonAnswer | None,
        *,
        thinking: bool | None,
        may_continue: bool = False,
    ) -> Conversation:
        """Checks the whole. `params` are the fields that the messages and `tool_choice` came from."""
        param, choice_param = params
        if not 0 < len(self._messages) <= MAX_MESSAGES:
            raise invalid(param, f"'{param}' must have 1 to {MAX_MESSAGES:,} messages with content.")
        if unknown := [name for name in tool_choice.names if name not in self._tools]:
            message = f"'{choice_param}' names {unknown[0][:128]!r}, which is not a given tool."
            raise invalid(choice_param, message)
        if tool_choice.mode == "required" and not self._tools:
            raise invalid(choice_param, f"'{choice_param}' requires a call, but no tools are given.")
        if may_continue and self.last_role == "assistant" and self._turn[0] == "user":
            raise invalid(param, f"The last of '{param}' has no content.")
        has_calls = any(isinstance(part, CallPart) for part in self._messages[-1].parts)
        continues = may_continue and self.last_role == "assistant" and not has_calls
        if continues and (answer or len(self._messages) == 1):
            problem = "a JSON format" if answer else "nothing before it"
            message = f"The last of '{param}' is the assistant's, and cannot be continued with {problem}."
            raise invalid(param, message)
        return Conversation(
            self._messages,
            list(self._markers.values()),
            tools=list(self._tools.values()),
            tool_choice=tool_choice,
            answer=answer,
            thinking=thinking,
            continues=continues,
        )

    def _begin(self, message: ConversationMessage) -> ConversationMessage:
        self._messages.append(message)
        self._open, self._marked_parts = message, 0
        return message

    def _add(self, part: MessagePart) -> None:
        parts = (self._open or self._begin(ConversationMessage(*self._turn))).parts
        parts.append(part)
        if not isinstance(part, ReasoningPart):  # a template puts that first, wherever it was sent
            self._marked_parts = len(parts)

    def _check_is_assistant(self, param: str) -> None:
        if self._turn[0] != "assistant":
            raise invalid(param, f"'{param}' belongs in a message of the assistant.")


def _parsed(arguments: str) -> Json | str:
    """A call's arguments as an object. Those that were cut short stay text, for the model to see."""
    try:
        return parse_object(arguments.strip().encode() or b"{}")
    except ApiError:
        return arguments
