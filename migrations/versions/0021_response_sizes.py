"""Each stored response's size. Those from before have none, so no bound takes them before they expire."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import index

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.add_column("stored_responses", sa.Column("size", sa.Integer()))
    index("stored_responses", "tenant_id", "id", "size")
