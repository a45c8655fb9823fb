"""Groups of usage as the pages list them: by name, and cut short without losing any."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec import UNSET

from saltgate.admin_ui.formats import meter_name
from saltgate.admin_ui.forms.shared import distinct_labels
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.metering.attribution.names import OTHERS
from saltgate.billing.metering.schemas import UsageRow
from saltgate.billing.metering.summary import GroupSums, UsageGroup, UsageSummary


class Ranking(NamedTuple):
    """The dearest groups of one currency. `rest` is the sum of its `others`, if it has more."""

    currency: str
    largest: list[UsageGroup]
    others: int
    rest: UsageGroup | None


class Labels:
    """Names groups. A key, end user or tag gets its tenant's name too among those of other tenants."""

    def __init__(self, names: NamesById, *, with_tenant: bool) -> None:
        self._tenants, self._keys = distinct_labels(names.tenants), distinct_labels(names.keys)
        self._with_tenant = with_tenant

    def of(self, row: UsageRow | UsageGroup) -> str:
        if row.meter:
            return meter_name(row.meter, row.ttl)
        tenant = self._tenants.get(row.tenant_id or "", "")
        if row.end_user is not UNSET or row.tag is not UNSET:
            name = row.end_user or row.tag or ("(no end user)" if row.tag is UNSET else "(no tag)")
            return f"{tenant}: {name}" if self._with_tenant else name
        if row.key_id:
            return f"{tenant}: {self._keys[row.key_id]}" if self._with_tenant else self._keys[row.key_id]
        return row.model or tenant


def rankings(summary: UsageSummary, most: int) -> list[Ranking]:
    """Up to `most` groups of each currency, since amounts in different ones cannot be ranked together."""
    by_currency = groupby(summary.data, lambda group: group.currency)
    return [_ranking(currency, list(groups), most) for currency, groups in by_currency]


def filters_of(group: UsageGroup) -> dict[str, str]:
    """The query parameters that choose just this group, or none if no filter can."""
    if None in (group.end_user, group.tag) or group.end_user == OTHERS:
        return {}
    return {
        name: value
        for name in ("tenant_id", "key_id", "model", "end_user", "tag")
        if (value := getattr(group, name))
    }


def _ranking(currency: str, groups: Sequence[UsageGroup], most: int) -> Ranking:
    if len(groups) <= most + 1:  # the row for the rest might as well have its name
        return Ranking(currency, list(groups), 0, None)
    others = groups[most:]
    earlier = [group.previous for group in others if group.previous]
    current = GroupSums.of([group.current for group in others])
    rest = UsageGroup(currency, current, GroupSums.of(earlier) if earlier else None)
    return Ranking(currency, list(groups[:most]), len(others), rest)
