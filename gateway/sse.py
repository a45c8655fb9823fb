"""Reads server-sent events as model servers send them, with all of an event's data on one line."""

DONE = b"[DONE]"
"""The data of the last event in OpenAI's streams."""

MAX_EVENT_BYTES = 16 * 1024 * 1024

_D = ord("d")


class EventTooLongError(ValueError):
    pass


class EventReader:
    """Splits one stream into events. It does no I/O itself, so it serves any HTTP client."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, piece: bytes, *, is_last: bool = False) -> list[bytes]:
        """Takes the stream's next bytes, and returns the data of the events that are now complete."""
        *lines, self._unread = (self._unread + piece + b"\n" * is_last).split(b"\n")
        if len(self._unread) > MAX_EVENT_BYTES:
            raise EventTooLongError(f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")
        return [
            line[5:].strip() if line[0] == _D else b'{"error":%s}' % line[6:]
            for line in lines
            if line.startswith((b"data:", b"error:"))  # llama.cpp has had a field of its own for errors
        ]
