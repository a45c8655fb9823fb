"""Reads arguments in Gemma 4's notation, and gives them as JSON as soon as that is certain."""

import re
from collections.abc import Callable

from saltgate.engine.text.json_arguments import within_quotes
from saltgate.engine.text.notations import QuoteNotation
from saltgate.engine.text.patterns import without_start_of

BARE_KEY = r'[^\s:,"<{}\[\]][^\n:,"<{}\[\]]*'

_KEY = re.compile(f"({BARE_KEY}):")
_SCALAR = re.compile(r"[-+.\w]+(?=[,}\]])")
_INSIDE_JSON_STRING = re.compile(r'(?:[^"\\]|\\.)*')
_PUNCTUATION = {",": ", ", ":": ": ", " ": ""}


class QuotedArguments:
    """Any value may also be JSON, which a grammar asks for where a schema could not be enforced otherwise.

    Each state reads what it can, and returns whether to go on.
    """

    def __init__(self, notation: QuoteNotation) -> None:
        self.are_whole = False
        self._quote = notation.quote
        self._unread = self._json = ""
        self._brackets: list[str] = []  # that are open
        self._key_is_due = False
        self._state: Callable[[], bool] = self._between_strings

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the text that is left, which must be given again before the next."""
        self._unread = text
        while self._unread and not self.are_whole and self._state():
            pass
        certain, self._json = self._json, ""
        return certain, self._unread

    def _between_strings(self) -> bool:
        unread = self._unread
        if unread[0] in "{}[],: ":
            self._punctuate(unread[0])
        elif unread.startswith(self._quote):
            self._turn(len(self._quote), '"', self._string)
        elif unread[0] == '"':
            self._turn(1, '"', self._json_string)
        elif self._key_is_due and (key := _KEY.match(unread)):
            self._turn(len(key[1]), f'"{within_quotes(key[1])}"', self._between_strings)
        elif not self._key_is_due and (scalar := _SCALAR.match(unread)):
            # Most templates write null in Python's way, and so their models do.
            self._turn(scalar.end(), scalar[0].replace("None", "null"), self._between_strings)
        else:
            return False
        return True

    def _punctuate(self, mark: str) -> None:
        if mark in "{[":
            self._brackets.append(mark)
        elif mark in "}]":
            self._brackets.pop()
        if mark != " ":
            self._key_is_due = mark in "{," and self._brackets[-1] == "{"
        self.are_whole = not self._brackets
        self._turn(1, _PUNCTUATION.get(mark, mark), self._between_strings)

    def _string(self) -> bool:
        text, found, _ = self._unread.partition(self._quote)
        if found:
            self._turn(len(text + found), within_quotes(text) + '"', self._between_strings)
        else:
            certain = without_start_of(self._quote, text)
            self._turn(len(certain), within_quotes(certain), self._string)
        return bool(found)

    def _json_string(self) -> bool:
        inside = _INSIDE_JSON_STRING.match(self._unread)
        assert inside
        if has_ended := self._unread.startswith('"', inside.end()):
            self._turn(inside.end() + 1, inside[0] + '"', self._between_strings)
        else:
            self._turn(inside.end(), inside[0], self._json_string)
        return has_ended

    def _turn(self, length: int, into: str, state: Callable[[], bool]) -> None:
        """Turns so many characters into JSON."""
        self._unread, self._state = self._unread[length:], state
        self._json += into
