"""`post_usage` as a single PostgreSQL statement, for the usual case.

A reply waits for its commit, and this takes one round trip where the general path takes eight or more. It
changes nothing if a record is already there, if a promotion of one of the tenants lapsed after the earliest
admission, or if there are receipts, names or cache data and one of the tenants was ever erased. Nor does it
if an end user was erased since that admission, if a new name has no room, if the calendar has changed, or if
a tenant's revision changed while it waited for the lock, since it could not see a total opened meanwhile.
A property test in tests/billing/test_posting.py holds the two equal.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.caching import statement as caching
from saltgate.billing.core.amounts import Amount, encode_amount
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.ledger.schemas import NewEntry
from saltgate.billing.ledger.service import new_entry
from saltgate.billing.metering.attribution import statement as by_name
from saltgate.billing.metering.rollups import roll_up
from saltgate.billing.metering.schemas import Posting
from saltgate.billing.metering.spending import (
    AnyTotal,
    BudgetTotal,
    Costs,
    EndUserTotal,
    Spending,
    Total,
    by_month,
    by_tenant,
    costs_of,
    need_the_calendar,
)
from saltgate.billing.metering.statement import statement_for

_Spent = msgspec.defstruct("_Spent", [*Total._fields, "spent"])
_encode = msgspec.json.Encoder(enc_hook=encode_amount).encode
_calendars: WeakKeyDictionary[Database, Calendar] = WeakKeyDictionary()  # which the statement checks


async def post_in_one_statement(database: Database, postings: Sequence[Posting]) -> Spending | None:
    """Post as `post_usage` does, or change nothing and return `None` if this is not the usual case."""
    costs = costs_of(posting.record for posting in postings)
    calendar = await _last_known_calendar(database) if need_the_calendar(costs) else None
    tables = _tables(postings, costs, calendar or Calendar(), database.clock())
    if calendar:
        tables["calendar"] = calendar
    tenant_ids = {key.tenant_id for key in costs}
    parameters = {name: _encode(table) for name, table in tables.items()} | {
        "tenants": _array(tenant_ids),
        "owners": _array({*tenant_ids, *(key.key_id for key in costs)}),
        "earliest": min(posting.record.created_at for posting in postings).isoformat().encode(),
    }
    if rows := await database.commit_statement(statement_for(tuple(parameters)), *parameters.values()):
        return {_total(*row): Amount(spent) for spent, *row in rows}
    _calendars.pop(database, None)
    return None


async def _last_known_calendar(database: Database) -> Calendar:
    if (calendar := _calendars.get(database)) is None:
        async with database.read() as tx:
            calendar = _calendars[database] = await get_calendar(tx)
    return calendar


def _tables(
    postings: Sequence[Posting], costs: Costs, calendar: Calendar, now: datetime
) -> dict[str, object]:
    """The parameters that go as JSON."""
    records, charges = [posting.record for posting in postings], by_tenant(costs)
    currencies = {record.tenant_id: record.currency for record in records}
    tables: dict[str, object] = {
        "records": records,
        "costs": charges,
        "entries": [
            new_entry(now, one, currencies[one], NewEntry("usage", -charges[one])) for one in charges
        ],
        "rollups": roll_up((record, 0) for record in records),
        "monthly": [_Spent(*total, cost) for total, cost in by_month(costs, calendar).items()],
    }
    if named := [record for record in records if record.is_attributed]:
        tables |= by_name.tables_for(named, calendar)
    if receipts := [posting.receipt for posting in postings if posting.receipt]:
        tables["receipts"] = receipts
    if cache := {posting.record.id: posting.cache for posting in postings if posting.cache}:
        tables |= caching.tables_for(cache, now)
    return tables


def _array(ids: Iterable[str]) -> bytes:
    return b"{%s}" % ",".join(ids).encode()


def _total(month: str | None, tenant_id: str, owner: str, *rest: Any) -> AnyTotal:
    if month is None:
        return BudgetTotal(tenant_id, owner, *rest)
    return EndUserTotal(tenant_id, month, owner) if tenant_id else Total(month, owner)
