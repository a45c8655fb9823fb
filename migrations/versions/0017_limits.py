"""Running totals for daily and total budgets, and for budgets on one model."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, keys, required

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    text = sa.Text()
    op.create_table(
        "budget_spending",
        *required(tenant_id=text, owner_id=text, model=text, starts_at=TIME, ends_at=TIME, spent=AMOUNT),
        *keys("budget_spending", ("owner_id", "model", "starts_at", "ends_at"), tenant_id="tenants"),
    )
