"""The table of costs. They are few, and when one ends depends on the others, so they are read together."""

from datetime import datetime

from msgspec.structs import asdict

from saltgate.billing.core.store.columns import table_of
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.costs.schemas import Cost, StoredCost
from saltgate.billing.prices.timeline import Status

costs = table_of("costs", StoredCost, noun="cost")


async def all_costs(tx: Transaction, model: str | None = None, member: str | None = None) -> list[Cost]:
    """The costs with their ends, the last to be set first. Of two with one start, that one counts."""
    stored = await tx.all(costs, StoredCost, *matching(costs, model=model, member=member))
    next_starts: dict[tuple[str, str], datetime] = {}
    dated = {}
    for one in sorted(stored, key=lambda one: (one.effective_from, one.id), reverse=True):
        replaced_at = next_starts.get((one.model, one.member))
        if one.withdrawn_at or (replaced_at and one.effective_until and one.effective_until <= replaced_at):
            replaced_at = None
        if not one.withdrawn_at:
            next_starts[one.model, one.member] = one.effective_from
        dated[one.id] = Cost(**asdict(one), replaced_at=replaced_at, status=_status(one, replaced_at, tx.now))
    return [dated[one.id] for one in stored]


async def get_cost(tx: Transaction, cost_id: str) -> Cost:
    stored = await tx.get(costs, StoredCost, cost_id)
    return next(one for one in await all_costs(tx, stored.model, stored.member) if one.id == cost_id)


async def list_costs(
    tx: Transaction, page: PageRequest, *, model: str | None = None, member: str | None = None
) -> Page[Cost]:
    older = [one for one in await all_costs(tx, model, member) if not page.cursor or one.id < page.cursor]
    return Page(older[: page.limit], older[page.limit - 1].id if len(older) > page.limit else None)


def _status(cost: StoredCost, replaced_at: datetime | None, now: datetime) -> Status:
    if cost.withdrawn_at:
        return "withdrawn"
    if replaced_at and replaced_at <= max(now, cost.effective_from):
        return "replaced"
    if cost.effective_until and cost.effective_until <= now:
        return "ended"
    return "current" if cost.effective_from <= now else "scheduled"
