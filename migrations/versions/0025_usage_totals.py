"""Running totals of the ledger's usage, which a job fills, and the indexes for accounting's reports."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0025"
down_revision = "0024"


def upgrade() -> None:
    op.create_table(
        "usage_totals",
        *required(tenant_id=sa.Text(), until=TIME, charged=AMOUNT),
        *keys("usage_totals", ("tenant_id", "until"), tenant_id="tenants"),
    )
    index("usage_totals", "until")
    index("invoices", "finalized_at")
    index("invoices", "voided_at")
    where = sa.text("kind != 'usage'")
    for name, columns in (("not_usage", ["id"]), ("tenant_id_not_usage", ["tenant_id", "id"])):
        op.create_index(
            f"ix_ledger_entries_{name}", "ledger_entries", columns, postgresql_where=where, sqlite_where=where
        )
