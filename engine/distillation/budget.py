"""The time that a distillation may take, and the reports of its progress."""

import time
from collections.abc import Callable

from saltgate.engine.distillation.workspace import Workspace

Report = Callable[[str, float, str], None]
"""Is told, after each step, the stage, the share of the time that has gone, and what has been done."""


class Budget:
    """The time of all runs on a head. Only work that was saved counts after a kill."""

    def __init__(self, workspace: Workspace, seconds: float, report: Report) -> None:
        self.seconds = seconds
        self._workspace = workspace
        self._report = report
        self._origin = time.monotonic() - workspace.record.seconds
        self.save()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    def note(self, stage: str, done: str) -> float:
        """Reports progress, and returns the share of the time that has gone."""
        self._report(stage, share := self.spent / self.seconds, done)
        return share

    def save(self) -> None:
        self._workspace.record.seconds = self.spent
        self._workspace.save_record()
