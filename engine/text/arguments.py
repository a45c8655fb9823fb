"""Readers of a call's arguments. Each takes their text in pieces, and gives JSON as soon as it is certain."""

import json
from collections.abc import Callable

from saltgate.engine.text.layout import END_ARGUMENTS, END_KEY, END_VALUE, KEY
from saltgate.engine.text.parameters import Parameters


class JsonArguments:
    """Reads arguments that are written as a JSON object, up to its closing brace."""

    def __init__(self) -> None:
        self.are_whole = False
        self._depth = 0
        self._in_string = self._is_escaped = False

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the text that is left."""
        for index, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == "\\":
                self._is_escaped = True
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.are_whole = True
                    return text[: index + 1], text[index + 1 :]
        return text, ""


class TaggedArguments:
    """Turns tagged arguments into JSON. Each state reads what it can, and returns whether to go on."""

    def __init__(self, parameters: Parameters) -> None:
        self.are_whole = False
        self._parameters = parameters
        self._parameter = parameters.unlisted
        self._unread, self._json, self._comma = "", "{", ""
        self._state: Callable[[], bool] = self._key

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the text that is left, which must be given again before the next."""
        self._unread = text
        while self._state():
            pass
        certain, self._json = self._json, ""
        return certain, self._unread

    def _key(self) -> bool:
        if self._unread.startswith(END_ARGUMENTS):
            self._unread, self.are_whole = self._unread.removeprefix(END_ARGUMENTS), True
            self._json += "}"
            return False
        key, found, after = self._unread.removeprefix(KEY).partition(END_KEY)
        if found:
            self._json += f'{self._comma}"{_in_quotes(key)}": '
            self._unread, self._comma, self._state = after, ", ", self._value
            self._parameter = self._parameters.of(key)
        return bool(found)

    def _value(self) -> bool:
        text, found, after = self._unread.partition(END_VALUE)
        start = text if found else without_start_of(END_VALUE, text)
        if self._parameter.is_container and start.startswith(("[", "{")):
            self._state = self._container
        elif found and (value := self._parameter.as_json(text)):
            self._json += value
            self._unread, self._state = after, self._key
        elif found or not self._parameter.may_be_json(start):
            self._json += '"'
            self._state = self._string
        else:
            return False
        return True

    def _container(self) -> bool:
        return self._pass_on(str, "")

    def _string(self) -> bool:
        return self._pass_on(_in_quotes, '"')

    def _pass_on(self, written: Callable[[str], str], ending: str) -> bool:
        text, found, after = self._unread.partition(END_VALUE)
        if found:
            self._json += written(text) + ending
            self._unread, self._state = after, self._key
        else:
            certain = without_start_of(END_VALUE, text)
            self._json += written(certain)
            self._unread = text[len(certain) :]
        return bool(found)


def without_start_of(marker: str, text: str) -> str:
    """`text` without an ending that may become `marker`."""
    begun = next((size for size in range(len(marker), 0, -1) if text.endswith(marker[:size])), 0)
    return text[: len(text) - begun]


def _in_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
