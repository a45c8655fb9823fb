"""What people call the things whose ids are in the audit log."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, column, null, select, table

from saltgate.billing.accounts.audit_fields import Fields, leaves
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.transaction import Transaction


class Source(NamedTuple):
    """Where a kind of thing is named. It is text, since most of these tables belong to later layers."""

    table: str
    name: str
    has_currency: bool = False


class Named(NamedTuple):
    """A thing that exists. Some have no name, such as a draft invoice."""

    name: str | None
    currency: str | None


SOURCES = {  # by the prefix of their ids
    "ten": Source("tenants", "name", has_currency=True),
    "key": Source("api_keys", "name"),
    "user": Source("users", "email"),
    "plan": Source("plans", "name", has_currency=True),
    "price": Source("prices", "model", has_currency=True),
    "cost": Source("costs", "model", has_currency=True),
    "mod": Source("models", "name"),
    "rep": Source("replicas", "model"),
    "inv": Source("invoices", "number"),
    "cn": Source("credit_notes", "number"),
    "led": Source("ledger_entries", "reference"),
    "promo": Source("promotions", "reference"),
}


def prefix_of(thing_id: str) -> str:
    return thing_id.partition("_")[0]


def ids_in(*all_fields: Fields) -> set[str]:
    """The ids that the fields refer to. Text that a user typed is no reference, whatever it looks like."""
    values = (value for fields in all_fields for path, value in leaves(fields) if refers(path[-1]))
    return {one for value in values for one in (value if isinstance(value, list) else [value]) if one}


def refers(field: str) -> bool:
    return field.endswith(("_id", "_ids")) and field not in ("tax_id", "external_id", "stripe_customer_id")


async def look_up(tx: Transaction, ids: Iterable[str]) -> dict[str, Named]:
    """Those of the things that exist now, by id."""
    wanted = set(filter(is_id, ids))
    found: dict[str, Named] = {}
    for prefix in SOURCES.keys() & map(prefix_of, wanted):
        source, its_ids = SOURCES[prefix], [one for one in wanted if prefix_of(one) == prefix]
        columns: list[ColumnElement[Any]] = [column("id"), column(source.name)]
        columns.append(column("currency") if source.has_currency else null())
        query = select(*columns).select_from(table(source.table)).where(column("id").in_(its_ids))
        rows = await tx.connection.execute(query)
        found |= {thing_id: Named(name, currency) for thing_id, name, currency in rows}
    return found
