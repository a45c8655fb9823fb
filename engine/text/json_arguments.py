"""Reads arguments that are written as JSON."""

import json


class JsonArguments:
    """Reads a JSON object that comes in pieces, or a list if those are its `brackets`, up to its end."""

    def __init__(self, brackets: str = "{}") -> None:
        self._brackets = brackets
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
            elif not self._in_string and character in self._brackets:
                self._depth += 1 if character == self._brackets[0] else -1
                if not self._depth:
                    self.are_whole = True
                    return text[: index + 1], text[index + 1 :]
        return text, ""


def within_quotes(text: str) -> str:
    """`text` as it is written inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
