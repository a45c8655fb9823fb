"""The end of a tenant's own price, tenants' discounts, and the prices that follow from those."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0024"
down_revision = "0023"


def upgrade() -> None:
    text = sa.Text()
    op.add_column("prices", sa.Column("effective_until", TIME))
    op.add_column("prices", sa.Column("list_price_id", text))
    op.add_column("prices", sa.Column("discount_percent", AMOUNT))
    index("prices", "list_price_id", "model")
    op.create_table(
        "discounts",
        *required(id=text, tenant_id=text, percent=AMOUNT, revision=sa.BigInteger()),
        *required(effective_from=TIME, created_at=TIME),
        sa.Column("model", text),
        sa.Column("effective_until", TIME),
        sa.Column("withdrawn_at", TIME),
        *keys("discounts", tenant_id="tenants"),
    )
    index("discounts", "tenant_id", "id")
    index("discounts", "revision")
