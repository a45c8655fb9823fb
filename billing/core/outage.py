import time

import structlog

_log = structlog.get_logger()


class Outage:
    """How long something has been failing. Only the start and the end are logged."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._since: float | None = None

    def __bool__(self) -> bool:
        return self._since is not None

    @property
    def seconds(self) -> float:
        return 0 if self._since is None else time.monotonic() - self._since

    def begin(self, cause: object) -> None:
        if self._since is None:
            self._since = time.monotonic()
            _log.error(f"{self._what} failed", cause=str(cause) or type(cause).__name__)

    def end(self) -> None:
        if self._since is not None:
            _log.info(f"{self._what} works again", seconds=round(self.seconds, 1))
            self._since = None
