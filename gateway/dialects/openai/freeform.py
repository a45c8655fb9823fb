"""OpenAI's custom tools, which take free text. Models know only functions, so it is one string argument."""

import json
import re
from contextlib import suppress

import msgspec
from msgspec import Struct

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.conversation import ConversationBuilder

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# The characters that are whole so far: the first half of a surrogate pair waits for the second.
_WHOLE = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*')


class InputFormat(Struct, frozen=True, omit_defaults=True):
    """Chat nests a grammar's `syntax` and `definition` under `grammar`, and Responses does not."""

    type: str | None = None
    syntax: str | None = None
    definition: str | None = None
    grammar: "InputFormat | None" = None

    def schema(self, builder: ConversationBuilder, path: str) -> Json:
        """The schema of a function that takes such text."""
        given, text = (
            self.grammar or self,
            {"type": "string", "description": "The whole input, as plain text."},
        )
        if given.definition and given.syntax == "regex":
            text["pattern"] = f"^(?:{given.definition})$"
        elif given.definition:
            text["description"] += f" It must follow this grammar:\n{given.definition}"
            builder.omissions.add(path, "The grammar is shown to the model, but is not enforced.")
        return {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }


def arguments_for(text: str) -> Json:
    return {"input": text}


class InputReader:
    """Takes the text out of one call's arguments as they come.

    An upstream's model may write other arguments than it was asked for. Those give their text at the end.
    """

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False

    @classmethod
    def whole(cls, arguments: str) -> str:
        reader = cls()
        return reader.read(arguments) + reader.rest()

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._is_inside:
            if not (opening := _OPENING.match(self._unread, endpos=_LONGEST_OPENING)):
                return ""
            self._unread, self._is_inside = self._unread[opening.end() :], True
        whole = _WHOLE.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return _unescaped(whole[0])

    def rest(self) -> str:
        if self._is_inside:
            return ""
        with suppress(msgspec.DecodeError, RecursionError):
            match msgspec.json.decode(self._unread):
                case {"input": str(text)} | str(text):
                    return text
                case dict(arguments) if [type(value) for value in arguments.values()] == [str]:
                    return "".join(arguments.values())
        return self._unread


def _unescaped(text: str) -> str:
    try:
        return str(json.loads(f'"{text}"', strict=False)).encode(errors="replace").decode()
    except ValueError:
        return text  # it has an escape that JSON lacks
