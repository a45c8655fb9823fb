"""Members' costs. Rollups are also keyed by member, which is empty for all usage until now."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, keys, required

revision = "0019"
down_revision = "0018"

_KEY = "tenant_id", "start", "billing_epoch", "key_id", "model", "tier", "price_id", "meter", "ttl", "member"


def upgrade() -> None:
    text = sa.Text()
    op.create_table(
        "costs",
        *required(id=text, model=text, member=text, per_million=sa.JSON(), currency=text),
        *required(effective_from=TIME, created_at=TIME),
        sa.Column("per_hour", AMOUNT),
        sa.Column("effective_until", TIME),
        sa.Column("note", text),
        sa.Column("withdrawn_at", TIME),
        *keys("costs"),
    )
    for name in ("usage_rollups", "pruned_usage"):
        with op.batch_alter_table(name) as table:
            table.add_column(sa.Column("member", text, nullable=False, server_default=""))
            table.drop_constraint(f"pk_{name}", type_="primary")
            table.create_primary_key(f"pk_{name}", list(_KEY))
