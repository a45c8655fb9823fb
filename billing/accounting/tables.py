from sqlalchemy import Column, ColumnElement, ForeignKey, Index, Table, literal_column

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn, metadata
from saltgate.billing.invoices.tables import invoices
from saltgate.billing.ledger.service import ledger_entries

# A row for each quarter of an hour in which a tenant was charged: all that it was charged before its end.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("tenant_id", ForeignKey(tenants.c.id), primary_key=True),
    Column("until", TimeColumn, primary_key=True),
    Column("charged", AmountColumn, nullable=False),
    Index(None, "until"),  # how far the totals go
)


def unindexed(column: ColumnElement[str]) -> ColumnElement[str]:
    """The column's value, hidden from SQLite's planner, which would prefer its index to a range of ids."""
    return column.concat(literal_column("''"))


IS_USAGE = unindexed(ledger_entries.c.kind) == "usage"
NOT_USAGE = ledger_entries.c.kind != literal_column("'usage'")  # with a parameter, no index below would apply

# The few entries among the millions for usage: everyone's, and one tenant's.
Index("ix_ledger_entries_not_usage", ledger_entries.c.id, postgresql_where=NOT_USAGE, sqlite_where=NOT_USAGE)
Index(
    "ix_ledger_entries_tenant_id_not_usage",
    *ledger_entries.c["tenant_id", "id"],
    postgresql_where=NOT_USAGE,
    sqlite_where=NOT_USAGE,
)
# The invoices that were issued or voided on a day.
Index(None, invoices.c.finalized_at)
Index(None, invoices.c.voided_at)
