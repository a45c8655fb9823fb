import logging
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec
import structlog
from structlog.typing import Processor

from saltgate.gateway.telemetry.log_format import LogFormat

_waiting: ContextVar[list[bytes] | None] = ContextVar("lines to be written together", default=None)


class _Stderr:
    def _take(self, line: str | bytes) -> None:
        line = (line.encode(errors="backslashreplace") if isinstance(line, str) else line) + b"\n"
        if (waiting := _waiting.get()) is None:
            _write(line)
        else:
            waiting.append(line)

    debug = info = warning = error = critical = _take


@contextmanager
def written_together() -> Iterator[None]:
    """Writes the block's lines at its end, as many at once as a pipe takes in one piece."""
    token, piece = _waiting.set(lines := list[bytes]()), b""
    try:
        yield
    finally:
        _waiting.reset(token)
        for line in lines:
            if piece and len(piece) + len(line) > select.PIPE_BUF:
                _write(piece)
                piece = b""
            piece += line
        if piece:
            _write(piece)


def _write(lines: bytes) -> None:
    """In one call, so that workers' lines do not mix. A full disk loses them, and fails nothing."""
    with suppress(OSError):
        os.write(2, lines)


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = max(logging.WARNING, min(record.levelno // 10 * 10, logging.CRITICAL))
        structlog.get_logger().log(level, record.getMessage(), logger=record.name, exc_info=record.exc_info)


GRANIAN_LOGGING: dict[str, Any] = {"handlers": {}, "loggers": {"_granian": {"propagate": True}}}


def configure_logging(log_format: LogFormat) -> None:
    """Sends our own lines, and libraries' warnings and errors, to standard error."""
    renderers: list[Processor]
    if log_format == "text" or (log_format == "auto" and sys.stderr.isatty()):
        # Plain tracebacks: the rich ones show local variables, which hold prompts and keys.
        renderers = [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                pad_event_to=0,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    else:
        renderers = [structlog.processors.format_exc_info, _as_json]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Forwarder()], level=logging.WARNING, force=True)
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes clients' bad headers
    logging.captureWarnings(True)


def _as_json(_logger: object, _method: str, event: Any) -> bytes:
    return msgspec.json.encode(event, enc_hook=str)
