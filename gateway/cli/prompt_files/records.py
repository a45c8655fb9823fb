"""Prompts and conversations in JSON Lines, or in one JSON list."""

import json
import re
from collections.abc import Iterator

from saltgate.billing.core.errors import InvalidInputError
from saltgate.engine.text.chat import Message
from saltgate.gateway.cli.prompt_files.names import plain, prompt_field, with_input

_ROLES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_BETWEEN_RECORDS = re.compile(r"(?:[\s,]|(?:#|//).*)*")


def conversations_in_json(text: str, key: str | None) -> list[list[Message]]:
    records = list(_records(text))
    if len(records) == 1 and isinstance(items := _listed(records[0][1]), list):
        records = [(f"Item {number}", item) for number, item in enumerate(items, 1)]
    conversations = []
    for place, record in records:
        try:
            conversations.append(_conversation(record, key))
        except InvalidInputError as error:
            raise InvalidInputError(f"{place}: {error}") from None
    return list(filter(None, conversations))


def _records(text: str) -> Iterator[tuple[str, object]]:
    """Yields each value with its place. One may span several lines."""
    decoder, line, last_start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        line, last_start = line + text.count("\n", last_start, start), start
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"Line {line} is not JSON: {error}.") from None
        yield f"Line {line}", record


def _listed(whole: object) -> object:
    """The records of a file that is one value, which may hold their list under a key."""
    if isinstance(whole, dict) and len(whole) == 1:
        [whole] = whole.values()
    return None if isinstance(whole, list) and any(map(_role, whole)) else whole


def _conversation(record: object, key: str | None) -> list[Message]:
    """Up to the user's last turn. It is empty if the record is."""
    if isinstance(record, dict) and record:
        fields = record["body"] if isinstance(record.get("body"), dict) else record  # a line of a batch
        lists = [name for name, value in fields.items() if value and isinstance(value, list)]
        if not (field := prompt_field(lists, key) or prompt_field(fields, key)):  # a conversation says more
            keys = ", ".join(fields)[:200]
            raise InvalidInputError(
                f"There is no key {key or 'prompt'!r} among {keys}; name one with --column."
            )
        messages, system = _conversation(with_input(field, fields), None), fields.get("system")
        has_system = messages and isinstance(system, str) and system
        return [{"role": "system", "content": system}, *messages] if has_system else messages
    if isinstance(record, list) and record:
        return _conversation(record[0], None) if isinstance(record[0], str) else _turns(record)
    if record and not isinstance(record, str):
        raise InvalidInputError(f"{record!r} is neither text nor a list of messages.")
    return [{"role": "user", "content": text}] if (text := _text(record)) else []


def _turns(turns: list[object]) -> list[Message]:
    """A conversation is cut at its first turn without text, or from a tool."""
    messages: list[Message] = []
    for turn in turns:
        if not (isinstance(turn, dict) and (role := _role(turn))):
            raise InvalidInputError("A message has no 'role' or 'from'.")
        text = _text(turn.get("content", turn.get("value", turn.get("text"))))
        if role in ("system", "user", "assistant") and text:
            messages.append({"role": role, "content": text})
        elif role != "system":
            break
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise InvalidInputError("The conversation does not open with text from the user.")
    return messages


def _role(turn: object) -> str | None:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(plain(role), plain(role)) if isinstance(role, str) else None


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, (_text(one.get("text")) for one in content if isinstance(one, dict))))
    # JSON can spell half of a surrogate pair, which is no text.
    return content.encode(errors="ignore").decode().strip() if isinstance(content, str) else ""
