"""Records and prices can have meters other than the token classes. Older rows have none, which is NULL."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("prices", sa.Column("unit_rates", sa.JSON))
    op.add_column("usage_records", sa.Column("units", sa.JSON))
