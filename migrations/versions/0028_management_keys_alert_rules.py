"""Management keys, and the alerts that a tenant sets for itself."""

import sqlalchemy as sa
from alembic import op

revision = "0028"
down_revision = "0027"


def upgrade() -> None:
    op.add_column(
        "api_keys", sa.Column("management", sa.Boolean(), nullable=False, server_default=sa.false())
    )
