"""Limits, running totals of spending, idempotency receipts, the audit log and the roster of workers."""

from collections import defaultdict
from datetime import UTC

import sqlalchemy as sa
from alembic import op

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn
from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, make_append_only, required

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _limits()
    _spending()
    op.add_column("usage_records", sa.Column("estimated", sa.Boolean, nullable=False, server_default="0"))
    op.create_table(
        "receipts",
        *required(tenant_id=sa.Text(), key_hash=sa.LargeBinary(), fingerprint=sa.LargeBinary()),
        *required(request_id=sa.Text(), expires_at=TIME),
        sa.Column("reply", sa.LargeBinary),
        *keys("receipts", ("tenant_id", "key_hash"), tenant_id="tenants"),
    )
    index("receipts", "expires_at")
    op.create_table(
        "audit_events",
        *required(id=sa.Text(), actor=sa.Text(), action=sa.Text(), target_id=sa.Text()),
        *required(details=sa.JSON(), created_at=TIME),
        sa.Column("tenant_id", sa.Text),
        *keys("audit_events", tenant_id="tenants"),
    )
    index("audit_events", "tenant_id", "id")
    make_append_only("audit_events", "audit log")
    op.create_table("workers", *required(id=sa.Text()), *keys("workers"))


def _limits() -> None:
    for table in ("tenants", "api_keys"):
        op.add_column(table, sa.Column("limits", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("tenants", sa.Column("credit_limit", AMOUNT))
    op.add_column("tenants", sa.Column("suspended_at", TIME))
    op.add_column("tenants", sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"))
    index("tenants", "revision")
    op.add_column("api_keys", sa.Column("expires_at", TIME))
    op.add_column("api_keys", sa.Column("previous_secret_hash", sa.LargeBinary))
    op.add_column("api_keys", sa.Column("previous_secret_expires_at", TIME))


def _spending() -> None:
    op.add_column("tenants", sa.Column("spent", AMOUNT, nullable=False, server_default="0"))
    op.create_table(
        "monthly_spending",
        *required(month=sa.Text(), owner_id=sa.Text(), spent=AMOUNT),
        *keys("monthly_spending", ("month", "owner_id")),
    )
    by_tenant: dict[str, Amount] = defaultdict(Amount)
    by_month: dict[tuple[str, str], Amount] = defaultdict(Amount)
    records = sa.text("SELECT tenant_id, key_id, cost, created_at FROM usage_records")
    typed = records.columns(cost=AmountColumn, created_at=TimeColumn)
    for tenant_id, key_id, cost, created_at in op.get_bind().execute(typed):
        by_tenant[tenant_id] += cost
        for owner_id in (tenant_id, key_id):
            by_month[f"{created_at.astimezone(UTC):%Y-%m}", owner_id] += cost

    tenants = sa.table("tenants", sa.column("id"), sa.column("spent", AmountColumn))
    for tenant_id, total in by_tenant.items():
        op.execute(tenants.update().where(tenants.c.id == tenant_id).values(spent=total))
    op.bulk_insert(
        sa.table(
            "monthly_spending", sa.column("month"), sa.column("owner_id"), sa.column("spent", AmountColumn)
        ),
        [{"month": month, "owner_id": owner, "spent": total} for (month, owner), total in by_month.items()],
    )
