"""Tenants and keys that come from other systems."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import index

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    text = sa.Text()
    op.add_column("tenants", sa.Column("external_id", text))
    op.add_column("tenants", sa.Column("stripe_customer_id", text))
    op.create_index("ix_tenants_external_id", "tenants", ["external_id"], unique=True)
    op.add_column("api_keys", sa.Column("imported", sa.Boolean(), nullable=False, server_default=sa.false()))
    index("api_keys", "previous_secret_hash")
