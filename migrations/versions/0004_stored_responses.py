"""Responses that tenants have stored."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "stored_responses",
        *required(id=sa.Text(), tenant_id=sa.Text(), input=sa.LargeBinary(), output=sa.LargeBinary()),
        *required(expires_at=TIME),
        *keys("stored_responses", tenant_id="tenants"),
    )
    index("stored_responses", "expires_at")
