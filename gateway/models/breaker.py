"""Ejects a member that keeps failing, and lets it back in once a trial request succeeds."""

import time

_FAILURES_IN_A_ROW = 3
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 10.0


class CircuitBreaker:
    """One tenant's requests may be what fails, so its failures alone eject the member only for itself."""

    def __init__(self) -> None:
        self.reset()

    @property
    def is_open(self) -> bool:
        return self._failures >= _FAILURES_IN_A_ROW

    @property
    def is_open_for_all(self) -> bool:
        return self.is_open and len(self._tenant_ids) > 1

    def reset(self) -> None:
        self.cause = ""
        self.is_in_doubt = False  # one tenant has failed there, and nobody has tried it since
        self._failures = 0
        self._tenant_ids: set[str] = set()
        self._pause = _FIRST_PAUSE_SECONDS
        self._trial_at = 0.0

    def allows(self, tenant_id: str) -> bool:
        return not self._shuts_out(tenant_id) or time.monotonic() >= self._trial_at

    def note_attempt(self, tenant_id: str) -> None:
        """A trial puts the next one off, for longer each time."""
        if self._shuts_out(tenant_id) and time.monotonic() >= self._trial_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._trial_at = time.monotonic() + self._pause

    def note_failure(self, tenant_id: str, cause: str) -> None:
        self.cause = cause
        self._failures += 1
        if len(self._tenant_ids) < 2:
            self._tenant_ids.add(tenant_id)
        self.is_in_doubt = self.is_open and not self.is_open_for_all
        if self._failures == _FAILURES_IN_A_ROW:
            self._trial_at = time.monotonic() + self._pause

    def note_success(self) -> None:
        if self._failures:
            self.reset()

    def _shuts_out(self, tenant_id: str) -> bool:
        return self.is_open and (self.is_open_for_all or tenant_id in self._tenant_ids)
