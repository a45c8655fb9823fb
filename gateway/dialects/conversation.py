"""Builds the neutral conversation. All dialects go through it, so equal conversations make equal prompts."""

from saltgate.engine.text.chat import Json, JsonAnswer, ToolChoice
from saltgate.engine.text.positions import ToolPosition
from saltgate.gateway.dialects.fields import MAX_MESSAGES
from saltgate.gateway.dialects.reasoning import ReasoningSettings
from saltgate.gateway.dialects.tool_set import ToolSet
from saltgate.gateway.errors import ApiError, invalid
from saltgate.gateway.http.bodies import parse_object
from saltgate.gateway.images import SentImage
from saltgate.gateway.omissions import Omissions
from saltgate.gateway.prompts import (
    CacheMarker,
    CallPart,
    Conversation,
    ConversationMessage,
    MessagePart,
    PartPosition,
    ReasoningPart,
    TextPart,
    note_in_place_of,
)


class ConversationBuilder:
    """Takes the tools first, then the turns. A turn becomes a message once something is added to it."""

    def __init__(self, omissions: Omissions) -> None:
        self.tools = ToolSet(omissions)
        self.omissions = omissions
        self._messages: list[ConversationMessage] = []
        self._turn: tuple[str, str | None] = "", None  # its role and name
        self._open: ConversationMessage | None = None
        self._marked_parts = 0  # of the last message, those that a marker would cover
        self._called: dict[str, str] = {}  # each call's tool, by the call's id
        self._has_turns = False  # besides the system's
        self._awaits_results = False  # the last message has calls
        self._markers: dict[PartPosition | ToolPosition | None, CacheMarker] = {}
        self._unshown: tuple[int, str, str] | None = None  # the last such content's message, field and type

    @property
    def last_role(self) -> str | None:
        return self._messages[-1].role if self._messages else None

    @property
    def has_markers(self) -> bool:
        return bool(self._markers)

    @property
    def _role(self) -> str:
        return self._open.role if self._open else self._turn[0]

    def begin_turn(self, role: str, name: str | None = None) -> None:
        """Begins a turn, unless the assistant goes on after its calls, whose results must come next."""
        self._turn = "system" if role == "developer" else role, name or None
        self._open = self._messages[-1] if role == "assistant" and self._awaits_results else None

    def add_text(self, text: str) -> None:
        self._add(TextPart(text))

    def add_reasoning(self, text: str, param: str) -> None:
        self._check_is_assistant(param)
        self._add(ReasoningPart(text))

    def add_call(self, call_id: str, name: str, arguments: Json | str, param: str) -> None:
        self._check_is_assistant(param)
        self._add(CallPart(call_id, name, _parsed(arguments) if isinstance(arguments, str) else arguments))
        self._called[call_id], self._awaits_results = name, True

    def begin_result(self, call_id: str, *, failed: bool = False) -> None:
        """Begins a tool's result, which is a message of its own. Its texts follow, and then `end_result`."""
        self._begin(ConversationMessage("tool", self._called.get(call_id), call_id))
        if failed:
            self.add_text("Error:")  # templates have no field for it

    def end_result(self) -> None:
        self._open = None

    def add_image(self, image: SentImage) -> None:
        """Whether the model is shown it is decided once the member is known."""
        if self._role in ("user", "tool"):
            self._add(image)
        else:
            self.add_unshown(image.kind, image.param)

    def add_unshown(self, kind: str, param: str) -> None:
        """Takes content that no model here can read, such as audio.

        It is refused if the reply is to answer it. In a result or an earlier turn a refusal would end the
        whole conversation, so there it is left out, and the model is told unless it wrote it.
        """
        self.omissions.add(param, f"Content of type {kind[:50]!r} is not shown to the model.")
        if self._role != "assistant":
            self.add_text(note_in_place_of(kind))
        if self._role not in ("assistant", "tool"):
            self._unshown = len(self._messages) - 1, param, kind

    def load_tool(self, name: str, param: str) -> None:
        """Makes a tool available from here on, as a search for tools does."""
        if not self._has_turns and self.tools.is_found(name):
            return  # it is listed with the others
        if text := self.tools.load(name):
            self.add_text(text)
        else:
            self.omissions.add(param, f"No tool is named {name[:128]!r}.")

    def withdraw_tool(self, name: str) -> None:
        if text := self.tools.withdraw(name):
            self.add_text(text)

    def mark(self, ttl: str, param: str) -> None:
        """Puts a cache marker after all that was added. Two markers in one position are one."""
        position: PartPosition | ToolPosition = ToolPosition(len(self.tools.by_name))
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
        reasoning: ReasoningSettings,
        *,
        may_continue: bool = False,
    ) -> Conversation:
        """Checks the whole. `params` are the fields that the messages and `tool_choice` came from."""
        param, choice_param = params
        if not 0 < len(self._messages) <= MAX_MESSAGES:
            raise invalid(param, f"'{param}' must have 1 to {MAX_MESSAGES:,} messages with content.")
        tool_choice = self.tools.checked(tool_choice, choice_param)
        if may_continue and self.last_role == "assistant" and self._turn[0] == "user":
            raise invalid(param, f"The last of '{param}' has no content.")
        continues = may_continue and self.last_role == "assistant" and not self._awaits_results
        if continues and (answer or len(self._messages) == 1):
            problem = "a JSON format" if answer else "nothing before it"
            message = f"The last of '{param}' is the assistant's, and cannot be continued with {problem}."
            raise invalid(param, message)
        conversation = Conversation(
            self._messages,
            list(self._markers.values()),
            tools=list(self.tools.by_name.values()),
            tool_choice=tool_choice,
            answer=answer,
            thinking=reasoning.thinking,
            continues=continues,
            effort=reasoning.effort,
            template_options=reasoning.template_options,
            budget_param=reasoning.budget_param,
            unlisted_tools=self.tools.unlisted,
        )
        if self._unshown and self._unshown[0] >= conversation.start_of_question:
            raise _not_readable(*self._unshown[1:])
        return conversation

    def _begin(self, message: ConversationMessage) -> ConversationMessage:
        self._messages.append(message)
        self._has_turns |= message.role != "system"
        self._open, self._marked_parts, self._awaits_results = message, 0, False
        return message

    def _add(self, part: MessagePart) -> None:
        parts = (self._open or self._begin(ConversationMessage(*self._turn))).parts
        parts.append(part)
        if not isinstance(part, ReasoningPart):  # a template puts that first, wherever it was sent
            self._marked_parts = len(parts)

    def _check_is_assistant(self, param: str) -> None:
        if self._turn[0] != "assistant":
            raise invalid(param, f"'{param}' belongs in a message of the assistant.")


def _not_readable(param: str, kind: str) -> ApiError:
    message = (
        f"Content of type {kind[:50]!r} at '{param}' is not supported. Models here take text and function "
        "calls, and some take images from the user or a tool. They take no audio, video or files."
    )
    return ApiError(400, "unsupported_parameter", message, param=param)


def _parsed(arguments: str) -> Json | str:
    """A call's arguments as an object. Those that were cut short stay text, for the model to see."""
    try:
        return parse_object(arguments.strip().encode() or b"{}")
    except ApiError:
        return arguments
