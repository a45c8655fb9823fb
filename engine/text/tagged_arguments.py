"""Reads arguments that are written as tags, and gives them as JSON as soon as that is certain."""

import re
from collections.abc import Callable

from saltgate.engine.text.json_arguments import JsonArguments, within_quotes
from saltgate.engine.text.notations import TagNotation
from saltgate.engine.text.parameters import Parameters
from saltgate.engine.text.patterns import pattern_of, without_start_of


class TaggedArguments:
    """Each state reads what it can, and returns whether to go on."""

    def __init__(self, tags: TagNotation, parameters: Parameters) -> None:
        self.are_whole = False
        self._tags = tags
        self._end_before_tag = re.compile(
            f"{re.escape(tags.end_value)}(?={pattern_of((tags.key, tags.end))})"
        )
        self._parameters = parameters
        self._parameter = parameters.unlisted
        self._inner = JsonArguments()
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
        if self._unread.startswith(self._tags.end):
            self._unread, self.are_whole = self._unread.removeprefix(self._tags.end), True
            self._json += "}"
            return False
        key, found, after = self._unread.removeprefix(self._tags.key).partition(self._tags.end_key)
        if found:
            self._json += f'{self._comma}"{within_quotes(key)}": '
            self._unread, self._comma, self._state = after, ", ", self._value
            self._parameter = self._parameters.of(key)
        return bool(found)

    def _value(self) -> bool:
        text, found, after = self._unread.partition(self._tags.end_value)
        start = text if found else without_start_of(self._tags.end_value, text)
        if found and self._parameter.is_quoted and text.startswith(('"', "[", "{")):
            # A string in JSON may hold the end tag, so that counts only where another tag follows it.
            if not (end := self._end_before_tag.search(self._unread)):
                return False
            text, after = self._unread[: end.start()], self._unread[end.end() :]
        if self._parameter.is_container and start.startswith(("[", "{")):
            self._inner, self._state = JsonArguments("[]" if start[0] == "[" else "{}"), self._container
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
        """It ends with its own bracket, since a string in it may hold the tag that ends a value."""
        if not self._inner.are_whole:
            more, self._unread = self._inner.read(self._unread)
            self._json += more
        if not (self._inner.are_whole and self._unread.startswith(self._tags.end_value)):
            return False
        self._unread, self._state = self._unread.removeprefix(self._tags.end_value), self._key
        return True

    def _string(self) -> bool:
        text, found, after = self._unread.partition(self._tags.end_value)
        if found:
            self._json += within_quotes(text) + '"'
            self._unread, self._state = after, self._key
        else:
            certain = without_start_of(self._tags.end_value, text)
            self._json += within_quotes(certain)
            self._unread = text[len(certain) :]
        return bool(found)
