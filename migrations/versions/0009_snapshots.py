"""Where a prompt has snapshots, so that advice knows what a model with running state can read."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("cache_uses", sa.Column("snapshots", sa.JSON(), nullable=False, server_default="null"))
