"""Reads a batch's input file into lines. A fault in its layout fails the batch before anything is billed."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from saltgate.billing.content.batches.schemas import BatchLine, BatchProblem
from saltgate.gateway.dialects.retrieval.embeddings import inputs_in
from saltgate.gateway.errors import ApiError
from saltgate.gateway.http.bodies import MAX_BODY_BYTES, parse_object
from saltgate.gateway.json_lines import LineError, LineReader
from saltgate.gateway.validation import validated

MOST_LINES = 50_000
MOST_EMBEDDINGS = 50_000  # as at OpenAI; a vector may take thousands of times the bytes of its input

_MOST_PROBLEMS = 100


class _Envelope(Struct, frozen=True):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)] | int
    body: dict[str, Any]
    method: str = "POST"
    url: str | None = None


class InputFile:
    """Parses an input file part by part. It collects `problems`, so that one try names them all."""

    def __init__(self, endpoint: str) -> None:
        self.problems: list[BatchProblem] = []
        self.is_hopeless = False
        self._endpoint = endpoint
        self._reader = LineReader(MAX_BODY_BYTES)
        self._numbers: dict[str, int] = {}  # by custom id
        self._embedding_count = 0

    @property
    def line_count(self) -> int:
        return len(self._numbers)

    def read(self, part: bytes, *, is_last: bool) -> list[BatchLine]:
        """The lines that this part completes, or none once there is a problem."""
        lines = []
        try:
            for number, text in self._reader.read(part, is_last=is_last):
                if not self.is_hopeless and (line := self._line(number, text)):
                    lines.append(line)
        except LineError as error:
            self._note("invalid_json_line", str(error), None, error.number)
            self.is_hopeless = True
        if is_last and not (self._numbers or self.problems):
            self._note("empty_file", "The input file has no requests.", None, None)
        return [] if self.problems else lines

    def _line(self, number: int, text: str) -> BatchLine | None:
        try:
            given = validated(_Envelope, parse_object(text.encode()))
        except ApiError as error:
            code = "invalid_json_line" if error.code == "invalid_json" else error.code
            message = str(error).replace("The request body", "This line")
            if code == "invalid_json_line":
                message += " Each request must be one whole object on a line of its own."
            return self._note(code, message, error.param, number)
        if (first := self._numbers.setdefault(custom_id := str(given.custom_id), number)) != number:
            message = f"Line {first} has this 'custom_id' too."
            return self._note("duplicate_custom_id", message, "custom_id", number)
        if given.method.strip().upper() != "POST":
            return self._note("invalid_method", "'method' must be POST.", "method", number)
        if given.url is not None and given.url.strip().strip("/") != self._endpoint.strip("/"):
            message = f"'url' must be the batch's endpoint, {self._endpoint}."
            return self._note("mismatched_endpoint", message, "url", number)
        if self.line_count > MOST_LINES:
            self.is_hopeless = True
            return self._note("too_many_tasks", f"A batch may have {MOST_LINES:,} requests.", None, number)
        if self._endpoint == "/v1/embeddings":
            self._embedding_count += len(inputs_in(given.body.get("input")))
        if self._embedding_count > MOST_EMBEDDINGS:
            self.is_hopeless = True
            message = f"A batch may have {MOST_EMBEDDINGS:,} inputs to embed, in all of its requests."
            return self._note("too_many_tasks", message, "body.input", number)
        return BatchLine(number, custom_id, msgspec.json.encode(given.body))

    def _note(self, code: str, message: str, param: str | None, number: int | None) -> BatchLine | None:
        self.problems.append(BatchProblem(code, message, param, number))
        self.is_hopeless |= len(self.problems) >= _MOST_PROBLEMS
        return None
