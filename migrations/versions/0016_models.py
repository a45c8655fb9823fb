"""Models and their members' health. A record names who served it, and an alert need not be about a tenant."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, keys, required

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    text, json = sa.Text(), sa.JSON()
    op.create_table(
        "models",
        *required(id=text, name=text, definition=json, api_keys=json, loaded=json, fixed=json),
        *required(fixed_keys=json, created_at=TIME, revision=sa.BigInteger()),
        *keys("models"),
        sa.UniqueConstraint("name", name="uq_models_name"),
    )
    op.create_table(
        "member_health",
        *required(model=text, member=text, state=text, detail=text, since=TIME),
        *keys("member_health", ("model", "member")),
    )
    op.add_column("usage_records", sa.Column("member", text))
    op.add_column("usage_records", sa.Column("trace", json))
    with op.batch_alter_table("alerts") as alerts:
        alerts.alter_column("tenant_id", existing_type=text, nullable=True)
