"""What an audit event's subject was called, and what it was before."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.add_column("audit_events", sa.Column("before", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("audit_events", sa.Column("names", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("audit_events", sa.Column("money_paths", sa.JSON(), nullable=False, server_default="null"))
    op.add_column("audit_events", sa.Column("currency", sa.Text()))
