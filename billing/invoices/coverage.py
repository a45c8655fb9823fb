"""Where an invoice's period starts, given the periods of the tenant's other invoices and drafts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.clock import QUARTER_HOUR, round_down
from saltgate.billing.core.months import Calendar
from saltgate.billing.invoices.schemas import InvoiceLine, InvoiceSummary


@dataclass(frozen=True)
class Coverage:
    """The time before `until` that a tenant has been billed for. A void invoice leaves a gap in it."""

    tenant: Tenant
    calendar: Calendar
    billed: Sequence[InvoiceSummary]
    until: datetime

    def last_end(self, at_most: datetime) -> datetime:
        ends = (one.period_end for one in self.billed if one.period_end <= at_most)
        return max(ends, default=round_down(self.tenant.created_at))

    def start_for(self, lines: Sequence[InvoiceLine]) -> datetime:
        """The start of a period that has all that the lines bill."""
        own = (line for line in lines if line.kind not in ("promotion", "tax"))  # those span the others
        return self.start_before(min([self.until, *map(self._first_billed, own)]))

    def start_before(self, moment: datetime) -> datetime:
        """Where the invoice before `moment` ended, skipping the months in which nothing happened."""
        if self._first_uncovered(moment) > moment:
            return moment
        month = self.calendar.month_of(min(moment, self.until - timedelta.resolution))
        return min(max(self.last_end(moment), month.start), moment)

    def _first_billed(self, line: InvoiceLine) -> datetime:
        """A line can begin in time that another invoice has billed, as a fee and a quarter of an hour do."""
        uncovered = self._first_uncovered(line.period_start)
        is_late = line.kind == "usage" and uncovered >= line.period_start + QUARTER_HOUR
        return line.period_start if is_late or uncovered >= line.period_end else uncovered

    def _first_uncovered(self, moment: datetime) -> datetime:
        for one in sorted(self.billed, key=lambda one: one.period_start):
            if one.period_start <= moment < one.period_end:
                moment = one.period_end
        return moment
