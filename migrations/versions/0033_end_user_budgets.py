"""The budgets that a tenant gives its end users."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0033"
down_revision = "0032"


def upgrade() -> None:
    text, number = sa.Text(), sa.Integer()
    op.create_table(
        "end_user_budget_policies",
        *required(tenant_id=text, allow_no_end_user=sa.Boolean(), own_budgets=number),
        *required(secret=sa.LargeBinary(), revision=sa.BigInteger(), generation=number),
        sa.Column("monthly_budget", AMOUNT),
        *keys("end_user_budget_policies", ("tenant_id",), tenant_id="tenants"),
    )
    index("end_user_budget_policies", "revision")
    op.create_table(
        "end_user_budgets",
        *required(id=text, tenant_id=text, end_user=text, created_at=TIME),
        sa.Column("monthly_budget", AMOUNT),
        *keys("end_user_budgets", tenant_id="tenants"),
        sa.UniqueConstraint("tenant_id", "end_user", name="uq_end_user_budgets_tenant_id_end_user"),
    )
    index("end_user_budgets", "tenant_id", "id")
