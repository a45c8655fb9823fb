"""Plans' discount bands, and tenants' commitments and fixed charges."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    text = sa.Text()
    op.add_column("plans", sa.Column("discount_bands", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("plans", sa.Column("discount_mode", text, nullable=False, server_default="graduated"))
    op.create_table(
        "commitments",
        *required(id=text, tenant_id=text, currency=text, amount=AMOUNT, first_month=text),
        *required(months=sa.Integer(), created_at=TIME, credited_invoice_ids=sa.JSON()),
        sa.Column("cancelled_at", TIME),
        *keys("commitments", tenant_id="tenants"),
    )
    op.create_table(
        "fixed_charges",
        *required(id=text, tenant_id=text, kind=text, description=text, quantity=sa.Integer()),
        *required(unit_amount=AMOUNT, currency=text, starts_at=TIME, created_at=TIME),
        *required(credited_invoice_ids=sa.JSON()),
        sa.Column("ends_at", TIME),
        sa.Column("reference", text),
        sa.Column("withdrawn_at", TIME),
        *keys("fixed_charges", tenant_id="tenants"),
    )
    for table in ("commitments", "fixed_charges"):
        index(table, "tenant_id", "id")
