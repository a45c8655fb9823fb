"""Bounds the work on a caller's schema, where references or alternatives can multiply it."""


class OverBudgetError(Exception):
    """The work has taken more steps than its budget had."""


class Budget:
    """A number of steps. They also count against the budget that this one is `within`."""

    def __init__(self, steps: int, within: "Budget | None" = None) -> None:
        self._left = steps
        self._within = within

    def spend(self, steps: int = 1) -> None:
        if steps > self._left:
            raise OverBudgetError
        self._left -= steps
        if self._within:
            self._within.spend(steps)
