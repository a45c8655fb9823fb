"""From the limits of one of LiteLLM's rows to an allowance that is no wider."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fractions import Fraction

from saltgate.billing.core.months import Calendar
from saltgate.gateway.importing.litellm.access import ModelNames
from saltgate.gateway.importing.litellm.allowances import Allowance, Cap
from saltgate.gateway.importing.litellm.rows import Budget, ModelBudget, Row
from saltgate.gateway.importing.litellm.values import exact

Note = Callable[[str], None]

_RATES = {
    "rpm_limit": "requests_per_minute",
    "tpm_limit": "tokens_per_minute",
    "max_parallel_requests": "concurrent_requests",
}
_DAY = timedelta(days=1)
_WORDS = {"hourly": "1h", "daily": "24h", "weekly": "7d", "monthly": "30d"}
_DURATION = re.compile(r"([0-9]{1,9})(mo|s|m|h|d|w)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "mo": 31 * 86_400}


@dataclass(frozen=True)
class LimitReader:
    names: ModelNames
    calendar: Calendar
    now: datetime

    def allowance(self, row: Row, shared: Budget | None, note: Note) -> Allowance:
        """Where the row has no limit of its own, that of the budget that it points to applies."""
        rows = [row, shared] if shared else [row]
        caps = [
            Cap(ours, exact(rate))
            for theirs, ours in _RATES.items()
            for rate in [getattr(one, theirs) for one in rows if getattr(one, theirs) is not None][:1]
        ]
        if budget := next((one for one in rows if one.max_budget is not None), None):
            period = next((one for one in rows if one.budget_duration), row)
            amount, spent = exact(budget.max_budget or 0), exact(max(row.spend, 0))
            caps.append(self._budget(amount, period.budget_duration, spent, period.budget_reset_at, note))
        for window in row.budget_limits:
            note("What was spent in a window of budget_limits is in no export, so the window starts anew.")
            caps.append(
                self._budget(exact(window.max_budget), window.budget_duration, Fraction(), None, note)
            )
        by_model = row.model_max_budget or (shared.model_max_budget if shared else {})
        for entry, cap in self._model_caps(row, by_model, note):
            caps += [replace(cap, model=name) for name in sorted(self.names.limited(entry))]
        allowed = Allowance(models=self.names.allowed(shared.allowed_models if shared else [], note))
        return Allowance(tuple(caps), self.names.allowed(row.models, note)) & allowed

    def _model_caps(
        self, row: Row, budgets: dict[str, ModelBudget | float], note: Note
    ) -> Iterator[tuple[str, Cap]]:
        for source in (row, row.metadata):
            for model, rate in source.model_rpm_limit.items():
                yield model, Cap("requests_per_minute", exact(rate))
            for model, rate in source.model_tpm_limit.items():
                yield model, Cap("tokens_per_minute", exact(rate))
        for model, given in budgets.items():
            budget = given if isinstance(given, ModelBudget) else ModelBudget(given)
            for theirs, ours in _RATES.items():
                if (limit := getattr(budget, theirs, None)) is not None:
                    yield model, Cap(ours, exact(limit))
            if (
                amount := budget.max_budget if budget.budget_limit is None else budget.budget_limit
            ) is not None:
                note("What was spent of a model's budget is in no export, so that budget starts anew.")
                if not (duration := budget.time_period or budget.budget_duration):
                    note("A model's budget that has no duration becomes a monthly one.")
                yield model, self._budget(exact(amount), duration or "1mo", Fraction(), None, note)

    def _budget(
        self, amount: Fraction, duration: str | None, spent: Fraction, reset_at: datetime | None, note: Note
    ) -> Cap:
        if not duration:
            return Cap("total_budget", max(amount - spent, Fraction()))
        if reset_at and reset_at <= self.now:
            spent, reset_at = Fraction(), None
        if (duration := _WORDS.get(duration.strip().lower(), duration.strip())) in ("30d", "1mo"):
            until = reset_at or self.calendar.month_of(self.now).end
            return Cap("monthly_budget", amount, used=spent, until=until)
        parts = _DURATION.match(duration)
        days = (
            Fraction(int(parts[1]) * _SECONDS[parts[2]], _SECONDS["d"]) if parts else Fraction(1)
        )  # as LiteLLM takes it
        if parts and days != 1:
            part = f"1/{math.ceil(days)} of it" if days > 1 else "the same amount"
            note(f"A budget for {parts[0]} has no equal. It becomes a daily budget of {part}.")
        whole_days = max(math.ceil(days), 1)
        until = reset_at or self.calendar.day_of(self.now + _DAY * min(whole_days - 1, 3660)).end
        daily, days_left = amount / whole_days, min(math.ceil((until - self.now) / _DAY), whole_days)
        used = max(daily - (amount - spent) / days_left, Fraction())
        return Cap("daily_budget", daily, used=used, until=until)
