"""Management keys, and the alerts that a tenant sets for itself."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0028"
down_revision = "0027"


def upgrade() -> None:
    op.add_column(
        "api_keys", sa.Column("management", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_table(
        "alert_rules",
        *required(id=sa.Text(), tenant_id=sa.Text(), name=sa.Text(), created_at=TIME),
        *required(emails=sa.JSON(), monthly_spending=sa.JSON(), budget_percents=sa.JSON()),
        *required(on_invoices=sa.Boolean(), on_payment_problems=sa.Boolean()),
        sa.Column("url", sa.Text()),
        sa.Column("encrypted_secret", sa.Text()),
        sa.Column("low_balance", AMOUNT),
        *keys("alert_rules", tenant_id="tenants"),
    )
    index("alert_rules", "tenant_id", "id")
    op.create_table(
        "alert_deliveries",
        *required(id=sa.Text(), tenant_id=sa.Text(), rule_id=sa.Text(), type=sa.Text(), occasion=sa.Text()),
        *required(data=sa.JSON(), status=sa.Text(), created_at=TIME),
        sa.Column("error", sa.Text()),
        sa.Column("tried_at", TIME),
        sa.UniqueConstraint("rule_id", "occasion", name="uq_alert_deliveries_rule_id_occasion"),
        *keys("alert_deliveries", tenant_id="tenants"),
    )
    index("alert_deliveries", "tenant_id", "id")
    index("alert_deliveries", "rule_id", "id")
