"""JSON Lines as people save them: UTF-8 or UTF-16, with any line ends, blank lines and byte order marks."""

import codecs
import json
import re

from saltgate.billing.core.errors import InvalidInputError

_LINE_END = re.compile(r"\r\n|\r|\n")  # not U+2028, which JSON may hold
_PADDING = "\ufeff\x1a \t"


class LineError(InvalidInputError):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"Line {number} {problem}.")
        self.number = number


class LineReader:
    """Splits a file into numbered lines as its parts arrive. The first part needs at least four bytes."""

    def __init__(self, longest: int | None = None) -> None:
        self._longest = longest
        self._decoder: codecs.IncrementalDecoder | None = None
        self._rest = ""
        self._count = 0

    def read(self, part: bytes, *, is_last: bool) -> list[tuple[int, str]]:
        self._decoder = self._decoder or codecs.getincrementaldecoder(json.detect_encoding(part))()
        try:
            text = self._rest + self._decoder.decode(part, is_last)
        except UnicodeDecodeError as error:
            before = self._rest + error.object[: error.start].decode(error.encoding)
            number = self._count + len(_LINE_END.split(before))
            raise LineError(number, "is not text in UTF-8 or UTF-16; save the file as UTF-8") from None
        held = "\r" if text.endswith("\r") and not is_last else ""  # it may be half of a line end
        lines = _LINE_END.split(text.removesuffix(held))
        for number, line in enumerate(lines, self._count + 1):
            if self._longest and len(line) > self._longest:
                raise LineError(number, f"has more than {self._longest:,} characters")
        self._rest = "" if is_last else lines.pop() + held
        numbered = [(number, line.strip(_PADDING)) for number, line in enumerate(lines, self._count + 1)]
        self._count += len(lines)
        return [(number, line) for number, line in numbered if line]
