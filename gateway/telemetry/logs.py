import logging
import os
import sys
from contextlib import suppress
from typing import Any

import msgspec
import structlog
from structlog.typing import Processor

from saltgate.gateway.telemetry.log_format import LogFormat


class _Stderr:
    """Writes each line at once, so workers' lines do not mix. A full disk loses it, and fails nothing."""

    def _write(self, line: str | bytes) -> None:
        with suppress(OSError):
            os.write(2, (line.encode(errors="backslashreplace") if isinstance(line, str) else line) + b"\n")

    debug = info = warning = error = critical = _write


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
