"""Tenants and keys that come from other systems. Transcripts, and a record's settings and ending."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    text = sa.Text()
    op.add_column("tenants", sa.Column("external_id", text))
    op.add_column("tenants", sa.Column("stripe_customer_id", text))
    op.add_column("tenants", sa.Column("transcript_hours", sa.Integer()))
    has_one = sa.text("external_id IS NOT NULL")
    op.create_index(
        "ix_tenants_external_id", "tenants", ["external_id"], unique=True, postgresql_where=has_one
    )
    for flag in ("imported", "transcript_access"):
        op.add_column("api_keys", sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false()))
    index("api_keys", "previous_secret_hash")
    op.add_column("usage_records", sa.Column("finish_reasons", sa.JSON()))
    op.add_column("usage_records", sa.Column("sampling", sa.JSON()))
    op.create_table(
        "transcripts",
        *required(id=text, tenant_id=text, ended_at=TIME, expires_at=TIME),
        *required(bytes_so_far=sa.BigInteger(), content=sa.LargeBinary()),
        *keys("transcripts", tenant_id="tenants"),
    )
    index("transcripts", "expires_at")
    index("transcripts", "tenant_id", "bytes_so_far")
