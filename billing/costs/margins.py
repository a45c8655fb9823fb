"""Revenue less cost, by model, member and tenant."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded, rounded_to
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.costs.below_cost import MarginWarning
from saltgate.billing.costs.lines import Line, margin_lines
from saltgate.billing.costs.query import Group, MarginQuery
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.costs.schemas import Cost
from saltgate.billing.costs.warnings import standing_warnings


class Margin(Struct, frozen=True, kw_only=True):
    """Revenue in one currency, with its cost in one currency, and the fields that it was grouped by.

    Where no cost was set, `cost` and `cost_currency` are null. `margin` is null then, and if the currencies
    differ. `cost` includes `idle_cost`, whose `tenant_id` is null. `member` is null if none was recorded.
    """

    model: str | UnsetType = UNSET
    member: str | UnsetType | None = UNSET
    tenant_id: str | UnsetType | None = UNSET
    tokens: int
    revenue: Amount
    currency: str
    cost: Amount | None
    cost_currency: str | None
    idle_cost: Amount
    idle_hours: Amount
    margin: Amount | None
    margin_percent: Amount | None


class MarginReport(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    """`totals` has a row for each pair of currencies. `exchange` has the rates that were applied."""

    start: datetime
    end: datetime
    exchange: list[str]
    totals: list[Margin]
    data: list[Margin]
    warnings: list[MarginWarning]


async def margin_report(tx: Transaction, query: MarginQuery) -> MarginReport:
    """If a server is running, `tx` must be a snapshot."""
    costs = [query.exchange.cost(one) for one in await all_costs(tx, query.model)]
    lines = await margin_lines(tx, query, costs)
    by_member = await asyncio.to_thread(_margins, lines, ["model", "member"])
    warnings = [*_losses(by_member, costs), *await standing_warnings(tx, query.model, query.exchange)]
    if query.tenant_id:
        tenant = await get_tenant(tx, query.tenant_id)
        lines = [one for one in lines if one.tenant_id == tenant.id]
        warnings = [one for one in warnings if one.concerns(tenant.id)]
    totals, rows = await asyncio.to_thread(lambda: (_margins(lines, ()), _margins(lines, query.group_by)))
    return MarginReport(*query.span(tx.now), query.exchange.texts, totals, rows, warnings)


def _margins(lines: Iterable[Line], group_by: Sequence[Group]) -> list[Margin]:
    """The sums of the lines: those with a margin first, and then the most revenue first."""
    groups: dict[tuple[Any, ...], list[Line]] = defaultdict(list)
    for line in lines:
        groups[line.currency, line.cost_currency, *(getattr(line, name) for name in group_by)].append(line)
    rows = [_sum(groups[key], group_by) for key in sorted(groups, key=str)]
    return sorted(rows, key=lambda row: (row.margin is None, -row.revenue))


def _sum(lines: Sequence[Line], group_by: Sequence[Group]) -> Margin:
    first = lines[0]
    revenue, cost = Amount.sum(one.revenue for one in lines), Amount.sum(one.cost for one in lines)
    margin = revenue - cost if first.cost_currency == first.currency else None
    share = margin.fraction / revenue.fraction if margin is not None and revenue else None
    return Margin(
        **{name: getattr(first, name) for name in group_by},
        tokens=sum(one.tokens for one in lines),
        revenue=revenue,
        currency=first.currency,
        cost=cost if first.cost_currency else None,
        cost_currency=first.cost_currency,
        idle_cost=Amount.sum(one.cost for one in lines if one.idle_hours),
        idle_hours=Amount.sum(one.idle_hours for one in lines),
        margin=margin,
        margin_percent=None if share is None else rounded_to(100 * share, 2),
    )


def _losses(by_member: Sequence[Margin], costs: Iterable[Cost]) -> Iterator[MarginWarning]:
    """An hourly member has no cost for a token to compare a price with, so what it earned is compared."""
    for cost in (one for one in costs if one.per_hour and one.status == "current"):
        its_own = (one for one in by_member if (one.model, one.member) == (cost.model, cost.member))
        margins = [one.margin for one in its_own if one.cost_currency == cost.currency]
        if len(margins) == 1 and (margin := margins[0]) and margin < Amount():
            loss = f"{rounded(-margin, cost.currency)} {cost.currency}"
            message = f"{cost.member} of {cost.model} cost {loss} more than it earned in this range."
            yield MarginWarning("loss", message, cost.model, cost.member, cost.id)
