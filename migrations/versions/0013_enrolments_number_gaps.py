"""Which admission store each worker uses, and the document numbers that a restore has lost."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, keys, required

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    for name in ("store_id", "host", "spool_folder"):
        op.add_column("workers", sa.Column(name, sa.Text))
    op.add_column("workers", sa.Column("expires_at", TIME))
    op.create_table(
        "number_gaps",
        *required(series=sa.Text(), after=sa.BigInteger()),
        sa.Column("last", sa.BigInteger),
        *keys("number_gaps", ("series", "after")),
    )
