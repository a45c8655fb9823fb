"""What an audit event's subject was called, and what it was before; and several old secrets for a key."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.add_column("audit_events", sa.Column("before", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("audit_events", sa.Column("names", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("audit_events", sa.Column("money_paths", sa.JSON(), nullable=False, server_default="null"))
    op.add_column("audit_events", sa.Column("currency", sa.Text()))
    op.create_table(
        "old_secrets",
        *required(secret_hash=sa.LargeBinary(), key_id=sa.Text(), hint=sa.Text()),
        *required(rotated_at=TIME, expires_at=TIME),
        *keys("old_secrets", ("secret_hash",), key_id="api_keys"),
    )
    index("old_secrets", "key_id")
    op.execute(
        "INSERT INTO old_secrets "
        "SELECT previous_secret_hash, id, '????', created_at, previous_secret_expires_at "
        "FROM api_keys WHERE previous_secret_hash IS NOT NULL"
    )
    op.drop_index("ix_api_keys_previous_secret_hash", "api_keys")
    op.drop_column("api_keys", "previous_secret_hash")
