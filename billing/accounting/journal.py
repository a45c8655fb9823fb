"""The ledger as a journal, with a chart of accounts. A tenant's one account is split into four."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from saltgate.billing.accounting.events import Event, daily_events
from saltgate.billing.accounting.figures import Figures
from saltgate.billing.accounting.query import ReportQuery, Scope
from saltgate.billing.accounting.repository import Span
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.ids import ids_from
from saltgate.billing.core.store.database import Database
from saltgate.billing.ledger.schemas import OTHER_ACCOUNT, Account, EntryKind

_ACCOUNTS: Mapping[Account, str] = {
    "revenue": "revenue:{kind}",
    "rounding": "revenue:rounding",
    "tax": "liabilities:tax",
    "funding": "assets:cash",
    "write_offs": "expenses:write_offs",
    "promotions": "expenses:promotions",
}
_OPENING = "equity:opening_balances"


class Posting(NamedTuple):
    """One line of a transaction. `amount` is a debit, or if negative a credit."""

    transaction_id: str
    date: str
    at: datetime
    tenant_id: str
    tenant_name: str
    kind: str
    reference: str | None
    account: str
    amount: Amount
    currency: str


async def daily_postings(database: Database, query: ReportQuery) -> AsyncIterator[list[Posting]]:
    """The postings of each day. A range with a start begins with the tenants' opening balances."""
    query.take_only("the journal", "from", "to")
    async with database.snapshot() as tx:
        scope = await Scope.of(tx, query)
        before = await Span(scope.tenant_id, None, scope.start).sums(tx) if scope.start else {}
    journal = _Journal(scope)
    if start := scope.start:
        openings = (_opening(scope, one, start, before[one]) for one in scope.customers)
        yield [posting for event in openings for posting in journal.enter(event)]
    async for events in daily_events(database, scope):
        yield [posting for event in events for posting in journal.enter(event)]


class _Journal:
    """Follows each tenant's balance, since its sign decides between receivables and customer credit."""

    def __init__(self, scope: Scope) -> None:
        self._customers = scope.customers
        self._balances: dict[str, Amount] = defaultdict(Amount)

    def enter(self, event: Event) -> list[Posting]:
        lines = [(f"{account}:{event.tenant_id}", amount) for account, amount in self._tenants_side(event)]
        lines += [(_account_of(entry.kind), entry.change) for entry in event.entries]
        if event.kind == "opening_balance":
            lines.append((_OPENING, -Amount.sum(amount for _, amount in lines)))
        name, currency = self._customers[event.tenant_id]
        heading = event.id, event.day, event.at, event.tenant_id, name, event.kind, event.reference
        return [Posting(*heading, account, amount, currency) for account, amount in lines if amount]

    def _tenants_side(self, event: Event) -> Iterator[tuple[str, Amount]]:
        zero, before = Amount(), self._balances[event.tenant_id]
        after = self._balances[event.tenant_id] = before + event.figures.get("balance", zero)
        yield "assets:receivable", max(after, zero) - max(before, zero)
        yield "liabilities:customer_credit", min(after, zero) - min(before, zero)
        yield "assets:uninvoiced_usage", event.figures.get("uninvoiced_usage", zero)
        yield "liabilities:promotional_credit", -event.figures.get("uninvoiced_promotions", zero)


def _opening(scope: Scope, tenant_id: str, start: datetime, before: Figures) -> Event:
    event_id, day = f"{ids_from('open', start)}{tenant_id[-14:]}", scope.calendar.day_of(start).name
    return Event(event_id, start, day, tenant_id, "opening_balance", before, [])


def _account_of(kind: EntryKind) -> str:
    return _ACCOUNTS[OTHER_ACCOUNT[kind]].format(kind=kind)
