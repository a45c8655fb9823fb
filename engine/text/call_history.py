"""Fits earlier calls to a model's format, and keeps the text beside them that a template would lose."""

import json
import re
import secrets
from functools import cached_property
from itertools import count

from saltgate.engine.text.chat import Json, Message, each_text
from saltgate.engine.text.layout import CallFormat
from saltgate.engine.text.notations import JSON


def in_format(messages: list[Message], calls: CallFormat) -> list[Message]:
    if calls.call_id:
        messages = _with_ids(messages, calls.call_id)
    if calls.notation == JSON:
        return messages
    # The template takes the arguments apart, so they must be an object, and it escapes nothing in them.
    tags = re.findall(r"</\w+", "".join(calls.pieces))
    closing_tag = re.compile(f"<(?={'|'.join(tag[1:] for tag in tags) or '(?!)'})")
    return [_with_objects(message, closing_tag) for message in messages]


def with_json_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def _with_objects(message: Message, closing_tag: re.Pattern[str]) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        function = {
            "name": name,
            "arguments": {"arguments": arguments} if isinstance(arguments, str) else arguments,
        }
        calls.append({**call, "function": each_text(function, lambda text: closing_tag.sub(r"<\\", text))})
    return {**message, "tool_calls": calls} if calls else message


def _with_ids(messages: list[Message], form: str) -> list[Message]:
    """Numbers the calls through the whole conversation. A result belongs to the last call that had its id."""
    indexes, ids, renamed = count(), dict[str, str](), list[Message]()
    for message in messages:
        changed: Json = {}
        for call in message.get("tool_calls") or ():
            ids[call["id"]] = form.format(name=call["function"]["name"], index=next(indexes))
            changed.setdefault("tool_calls", []).append({**call, "id": ids[call["id"]]})
        if message.get("tool_call_id") in ids:
            changed["tool_call_id"] = ids[message["tool_call_id"]]
        renamed.append({**message, **changed})
    return renamed


class TextBeforeCalls:
    """Takes the text out of each turn that has calls, and writes it into the prompt just before them.

    A turn of its own would break the order of roles that such templates demand. The place is found by a mark
    that nobody can guess, before the name in the turn's first call.
    """

    def __init__(self, calls: CallFormat) -> None:
        self._calls = calls
        self._texts: dict[str, str] = {}

    @cached_property
    def _nonce(self) -> str:
        return secrets.token_hex(12)

    def taken_from(self, message: Message) -> Message:
        if not (message.get("tool_calls") and message["content"]):
            return message
        self._texts[number := str(len(self._texts))] = message["content"]
        first, *others = message["tool_calls"]
        function = {**first["function"], "name": f"{self._nonce}{number}x{first['function']['name']}"}
        return {**message, "content": "", "tool_calls": [{**first, "function": function}, *others]}

    def put_back(self, prompt: str) -> str:
        """A template may repeat a call's name in its result, so only the first mark of a turn counts."""
        if not self._texts:
            return prompt
        pieces = re.split(f"{self._nonce}([0-9]+)x", prompt)
        opening, closing = self._calls.around_text
        for at in range(1, len(pieces), 2):
            if text := self._texts.pop(pieces[at], ""):
                before, start, rest = pieces[at - 1].rpartition(self._calls.start)
                pieces[at - 1] = before + opening + text + closing + start + rest
        return "".join(pieces[::2])
