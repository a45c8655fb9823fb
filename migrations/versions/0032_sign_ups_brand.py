"""Sign-ups, their settings and the trials that were given, and the operator's name and logo."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0032"
down_revision = "0031"


def upgrade() -> None:
    text, binary = sa.Text(), sa.LargeBinary()
    op.create_table(
        "brand",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("name", text),
        sa.Column("logo_version", text),
        sa.Column("public_prices", sa.Boolean()),
        sa.Column("logo", binary),
        *keys("brand"),
    )
    op.execute("INSERT INTO brand (id) VALUES (1)")
    op.create_table(
        "sign_up_settings",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        *required(settings=sa.JSON()),
        *keys("sign_up_settings"),
    )
    op.execute("INSERT INTO sign_up_settings VALUES (1, '{}')")
    op.create_table(
        "sign_ups",
        *required(id=text, email=text, status=text, created_at=TIME, expires_at=TIME, mailbox_hash=binary),
        *(sa.Column(name, text) for name in ("name", "plan_id", "purpose")),
        *keys("sign_ups"),
    )
    index("sign_ups", "expires_at")
    op.create_table("trial_claims", *required(mailbox_hash=binary), *keys("trial_claims", ("mailbox_hash",)))
