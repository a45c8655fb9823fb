"""What pruned records came to, when a tenant was erased, and which restore a database came from."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("installation", sa.Column("restore_id", sa.Text, nullable=False, server_default=""))
    op.add_column("tenants", sa.Column("erased_at", TIME))
    op.create_table(
        "pruning",
        sa.Column("id", sa.Integer, autoincrement=False),
        sa.Column("horizon", TIME),
        *keys("pruning"),
    )
    op.execute("INSERT INTO pruning (id) VALUES (1)")
    line = [
        *required(tenant_id=sa.Text(), start=TIME, billing_epoch=sa.Integer(), key_id=sa.Text()),
        *required(model=sa.Text(), tier=sa.Text(), price_id=sa.Text(), meter=sa.Text(), ttl=sa.Text()),
    ]
    op.create_table(
        "pruned_usage",
        *line,
        *required(quantity=sa.BigInteger()),
        *keys(
            "pruned_usage",
            tuple(column.name for column in line),
            tenant_id="tenants",
            key_id="api_keys",
            price_id="prices",
        ),
    )
    index("pruned_usage", "start")
