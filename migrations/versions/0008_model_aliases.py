"""The aliases of served models."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import keys, required

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "model_aliases", *required(alias=sa.Text(), model=sa.Text()), *keys("model_aliases", ("alias",))
    )
