"""Builds the neutral conversation. All dialects go through it, so equal conversations make equal prompts."""

import re
from dataclasses import dataclass, field

from engine.text.chat import Json, JsonAnswer, Message, Tool, ToolChoice
from engine.text.places import Place, ToolPlace
from gateway.backends.interface import CacheMarker, Conversation
from gateway.dialects.fields import MAX_MESSAGES
from gateway.errors import ApiError, invalid
from gateway.http.bodies import parse_object

MAX_TOOLS = 1024

_BETWEEN_PARTS = "\n"
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


@dataclass
class _Draft:
    fields: Json
    texts: list[str] = field(default_factory=list)
    length: int = 0
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Message:
        message = self.fields | {"content": _BETWEEN_PARTS.join(self.texts)}
        if reasoning := _BETWEEN_PARTS.join(filter(None, self.reasoning)):
            message["reasoning_content"] = reasoning
        return message | {"tool_calls": self.calls} if self.calls else message


class ConversationBuilder:
    """Tools come first, then the turns. A turn becomes a message once something is added to it."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._drafts: list[_Draft] = []
        self._turn: Json = {}
        self._open: _Draft | None = None
        self._called: dict[str, str] = {}  # each call's tool, by the call's id
        self._markers: dict[Place | ToolPlace | None, CacheMarker] = {}

    @property
    def last_role(self) -> str | None:
        return self._drafts[-1].fields["role"] if self._drafts else None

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
        """`params` are the fields of the name and of the schema."""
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
        self._turn = {"role": "system" if role == "developer" else role} | ({"name": name} if name else {})
        self._open = None

    def add_text(self, text: str) -> None:
        draft = self._draft()
        draft.length += len(text) + (len(_BETWEEN_PARTS) if draft.texts else 0)
        draft.texts.append(text)

    def add_reasoning(self, text: str, param: str) -> None:
        self._assistant(param).reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str, param: str) -> None:
        function = {
            "name": name,
            "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments,
        }
        self._assistant(param).calls.append({"id": call_id, "type": "function", "function": function})
        self._called[call_id] = name

    def begin_result(self, call_id: str, *, failed: bool = False) -> None:
        """It is a message of its own. Its texts follow, and then `end_result`."""
        named = {"name": self._called[call_id]} if call_id in self._called else {}
        self._open = _Draft({"role": "tool", "tool_call_id": call_id, **named})
        self._drafts.append(self._open)
        if failed:
            self.add_text("Error:")  # templates have no field for it

    def end_result(self) -> None:
        self._open = None

    def mark(self, ttl: str, param: str) -> None:
        """At the end of all that was added. Two markers in one place are one."""
        place: Place | ToolPlace = ToolPlace(len(self._tools))
        if self._drafts:
            place = Place(len(self._drafts) - 1, self._drafts[-1].length, len(self._drafts[-1].calls))
        if (first := self._markers.setdefault(place, CacheMarker(place, ttl, param))).ttl != ttl:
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
        """`params` are the fields of the messages and of `tool_choice`."""
        param, choice_param = params
        if not 0 < len(self._drafts) <= MAX_MESSAGES:
            raise invalid(param, f"'{param}' must have 1 to {MAX_MESSAGES:,} messages with content.")
        if unknown := [name for name in tool_choice.names if name not in self._tools]:
            raise invalid(
                choice_param, f"'{choice_param}' names {unknown[0][:128]!r}, which is not a given tool."
            )
        if tool_choice.mode == "required" and not self._tools:
            raise invalid(choice_param, f"'{choice_param}' requires a call, but no tools are given.")
        if may_continue and self.last_role == "assistant" and self._turn["role"] == "user":
            raise invalid(param, f"The last of '{param}' has no content.")
        continues = may_continue and self.last_role == "assistant" and not self._drafts[-1].calls
        if continues and (answer or len(self._drafts) == 1):
            problem = "a JSON format" if answer else "nothing before it"
            raise invalid(
                param, f"The last of '{param}' is the assistant's, and cannot be continued with {problem}."
            )
        return Conversation(
            [draft.message() for draft in self._drafts],
            list(self._markers.values()),
            tools=list(self._tools.values()),
            tool_choice=tool_choice,
            answer=answer,
            thinking=thinking,
            continues=continues,
        )

    def _draft(self) -> _Draft:
        if self._open is None:
            self._open = _Draft(self._turn)
            self._drafts.append(self._open)
        return self._open

    def _assistant(self, param: str) -> _Draft:
        if self._turn.get("role") != "assistant":
            raise invalid(param, f"'{param}' belongs in a message of the assistant.")
        return self._draft()


def _parsed(arguments: str) -> Json | str:
    """A call that was cut short comes back as it was, so that the model can be told."""
    try:
        return parse_object(arguments.strip().encode() or b"{}")
    except ApiError:
        return arguments
