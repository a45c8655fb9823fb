"""Reads server-sent events as model servers send them, with all of an event's data on one line."""

import re

DONE = b"[DONE]"
"""The data of the last event in OpenAI's streams."""

MAX_EVENT_BYTES = 16 * 1024 * 1024

_DATA = re.compile(rb"\ndata:(.*)")
_ERROR = re.compile(rb"\nerror:(.*)")


class EventTooLongError(ValueError):
    pass


class EventReader:
    """Splits one stream into events. It does no I/O itself, so it serves any HTTP client."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, piece: bytes, *, is_last: bool = False) -> list[bytes]:
        """Takes the stream's next bytes, and returns the data of the events that are now complete."""
        lines, _, self._unread = (self._unread + piece + b"\n" * is_last).rpartition(b"\n")
        if len(self._unread) > MAX_EVENT_BYTES:
            raise EventTooLongError(f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")
        lines = b"\n" + lines
        if b"\nerror:" in lines:  # llama.cpp has had a field of its own for errors
            lines = _ERROR.sub(rb'\ndata:{"error":\1}', lines)
        return list(map(bytes.strip, _DATA.findall(lines)))
