"""The console's users and sessions, timings and refusals, and more of each request."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column(
        "installation", sa.Column("is_demo", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    for column in (
        sa.Column("error", sa.Text()),
        sa.Column("timings", sa.JSON()),
        sa.Column("cache", sa.JSON()),
        sa.Column("speculation", sa.JSON(), nullable=False, server_default="{}"),
    ):
        op.add_column("usage_records", column)
    _create_users()
    _create_activity()


def _create_users() -> None:
    op.create_table(
        "users",
        *required(id=sa.Text(), role=sa.Text(), created_at=TIME),
        *(sa.Column(name, sa.Text()) for name in ("email", "tenant_id", "password_hash", "link_made_by")),
        *(sa.Column(name, TIME) for name in ("link_expires_at", "joined_at")),
        sa.Column("link_hash", sa.LargeBinary()),
        *keys("users", tenant_id="tenants"),
        sa.UniqueConstraint("email", name="uq_users_email"),
        sa.UniqueConstraint("link_hash", name="uq_users_link_hash"),
    )
    index("users", "tenant_id")
    op.create_table(
        "sessions",
        *required(id=sa.Text(), user_id=sa.Text(), secret_hash=sa.LargeBinary(), address=sa.Text()),
        *required(browser=sa.Text(), created_at=TIME, expires_at=TIME),
        *keys("sessions", user_id="users"),
        sa.UniqueConstraint("secret_hash", name="uq_sessions_secret_hash"),
    )
    index("sessions", "user_id")
    op.create_table(
        "password_attempts",
        *required(subject=sa.LargeBinary(), attempts=sa.Integer(), until=TIME),
        *keys("password_attempts", ("subject",)),
    )


def _create_activity() -> None:
    op.create_table(
        "activity",
        *required(start=TIME, worker_id=sa.Text(), model=sa.Text(), counts=sa.JSON()),
        *keys("activity", ("start", "worker_id", "model")),
    )
    op.create_table(
        "refusals",
        *required(id=sa.Text(), route=sa.Text(), status=sa.Integer(), code=sa.Text()),
        *required(count=sa.BigInteger(), created_at=TIME),
        *(sa.Column(name, sa.Text()) for name in ("tenant_id", "key_id", "param", "message")),
        *keys("refusals"),
    )
    index("refusals", "tenant_id", "id")
