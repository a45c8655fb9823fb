"""Reshapes a conversation that the APIs allow into one that a strict template takes."""

import hashlib
import re
import string
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from saltgate.engine.text import probes
from saltgate.engine.text.chat import Json, Message
from saltgate.engine.text.patterns import SHORT_ID, WILDCARDS
from saltgate.engine.text.template import ChatTemplate

_BETWEEN_MESSAGES = "\n\n"
_MISSING_TURN = "..."  # some templates refuse an empty one
_ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class TemplateConstraints:
    """What a template demands of a chat, each found by two probes that differ only in that."""

    short_ids: bool
    single_calls: bool
    no_system: bool
    system_first: bool
    alternation: bool
    user_last: bool  # or else it drops the system text

    @classmethod
    def probe(cls, template: ChatTemplate) -> Self:
        def shown(*messages: Message) -> str:
            return probes.shown(template, list(messages))

        def with_tools(*messages: Message) -> str:
            return probes.shown(template, list(messages), probes.TOOL)

        system, user, assistant = probes.SYSTEM, probes.USER, probes.ASSISTANT
        exchange = probes.exchange(probes.ID)
        takes_turns, takes_calls = bool(shown(user, assistant, user)), bool(with_tools(*exchange))
        two_calls = with_tools(*probes.exchange(probes.ID, "probe0002"))
        drops_second = two_calls.count("probe_key") == with_tools(*exchange).count("probe_key")
        later_system = {"role": "system", "content": "probe_later"}
        after_results = with_tools(system, *exchange)
        return cls(
            short_ids=takes_calls and not with_tools(*probes.exchange(f"call_{probes.ID}")),
            single_calls=takes_calls and (not two_calls or drops_second),
            no_system=takes_turns and not shown(system, user),
            system_first=takes_turns
            and "probe_later" not in shown(system, user, assistant, later_system, user),
            alternation=takes_turns and not shown(user, user),
            user_last="probe_system" in with_tools(system, user)
            and bool(after_results)
            and "probe_system" not in after_results,
        )

    def met_by_calls(self, messages: list[Message]) -> list[Message]:
        messages = _with_single_calls(messages) if self.single_calls else messages
        return [_with_short_ids(message) for message in messages] if self.short_ids else messages

    def met_by_roles(self, messages: list[Message]) -> list[Message]:
        if self.no_system or self.system_first:
            others = (index for index, message in enumerate(messages) if message["role"] != "system")
            kept = 0 if self.no_system else next(others, len(messages))
            later = [{**one, "role": "user"} if one["role"] == "system" else one for one in messages[kept:]]
            messages = [_joined(messages[:kept]), *later] if kept else later
        return _alternating(messages) if self.alternation else messages

    def met_by_system_text(self, messages: list[Message]) -> list[Message]:
        """Moves system text that would be dropped into the last user turn, so the prompt begins as before."""
        roles = [message["role"] for message in messages]
        if not self.user_last or "user" not in roles or roles[0] != "system" or roles[-1] == "user":
            return messages
        last = len(roles) - 1 - roles[::-1].index("user")
        return [*messages[1:last], _joined([messages[0], messages[last]]), *messages[last + 1 :]]


def _with_short_ids(message: Message) -> Message:
    changed: Json = {}
    if "tool_call_id" in message:
        changed["tool_call_id"] = _short_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in calls]
    return {**message, **changed}


def _short_id(call_id: str) -> str:
    """A nine-character id that depends only on `call_id`, so a prompt begins as the one before it did."""
    if re.fullmatch(WILDCARDS[SHORT_ID], call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Splits turns of several calls, each followed by its result, since such a template shows no ids."""
    unread, single = deque(messages), []
    while unread:
        message = unread.popleft()
        if len(calls := message.get("tool_calls") or ()) < 2:
            single.append(message)
            continue
        results: dict[str | None, list[Message]] = {}
        while unread and unread[0]["role"] == "tool":
            results.setdefault(unread[0].get("tool_call_id"), []).append(unread.popleft())
        for call in calls:
            single += [{**message, "tool_calls": [call]}, *results.pop(call["id"], ())]
            message = {"role": "assistant", "content": ""}
        single += [result for unclaimed in results.values() for result in unclaimed]
    return single


def _alternating(messages: list[Message]) -> list[Message]:
    """Makes the user and the assistant speak in turn. Calls and their results do not count as speaking."""
    turns: list[Message] = []
    due = "user"
    for role, run in groupby(messages, lambda message: message["role"]):
        if role not in ("user", "assistant"):
            turns += run
            continue
        message = _joined(list(run))
        if role != due:
            turns.append({"role": due, "content": _MISSING_TURN})
        turns.append(message)
        due = "assistant" if role == "user" or message.get("tool_calls") else "user"
    return turns


def _joined(messages: list[Message]) -> Message:
    """Joins messages into one, with the role of the last."""
    if len(messages) == 1:
        return messages[0]
    joined = {key: value for message in messages for key, value in message.items()}
    joined["content"] = _BETWEEN_MESSAGES.join(filter(None, (message["content"] for message in messages)))
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return joined | {"tool_calls": calls} if calls else joined
