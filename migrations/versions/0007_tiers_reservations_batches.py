"""Prices of service tiers, reserved throughput, and batch jobs with their files."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    multipliers = '{"priority": "2", "flex": "0.5", "batch": "0.5"}'
    for table, name, kind, default in (
        ("prices", "tier_multipliers", sa.JSON(), multipliers),
        ("cache_uses", "tier", sa.Text(), "default"),
        ("plans", "reserved_tokens_per_minute", sa.BigInteger(), "0"),
        ("plans", "reservation_fee", AMOUNT, "0"),
        ("tenants", "reserved_tokens_per_minute", sa.BigInteger(), "0"),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    _create_files()
    _create_batches()


def _create_files() -> None:
    op.create_table(
        "files",
        *required(id=sa.Text(), tenant_id=sa.Text(), purpose=sa.Text(), filename=sa.Text()),
        *required(created_at=TIME, expires_at=TIME, has_failures=sa.Boolean()),
        sa.Column("size", sa.BigInteger()),
        sa.Column("batch_id", sa.Text()),
        *keys("files", tenant_id="tenants"),
    )
    index("files", "tenant_id", "id")
    index("files", "expires_at")
    op.create_table(
        "file_parts",
        *required(file_id=sa.Text(), number=sa.Integer(), content=sa.LargeBinary()),
        *keys("file_parts", ("file_id", "number"), file_id="files"),
    )


def _create_batches() -> None:
    op.create_table(
        "batches",
        *required(id=sa.Text(), tenant_id=sa.Text(), key_id=sa.Text(), endpoint=sa.Text()),
        *required(input_file_id=sa.Text(), labels=sa.JSON(), output_seconds=sa.Integer(), status=sa.Text()),
        *required(times=sa.JSON(), problems=sa.JSON(), totals=sa.JSON(), reached=sa.Integer()),
        *required(created_at=TIME, expires_at=TIME),
        *(sa.Column(name, sa.Text()) for name in ("output_file_id", "error_file_id", "worker_id")),
        sa.Column("taken_until", TIME),
        *keys("batches", tenant_id="tenants", key_id="api_keys"),
    )
    index("batches", "tenant_id", "id")
    index("batches", "taken_until")
    op.create_table(
        "batch_lines",
        *required(
            batch_id=sa.Text(), number=sa.Integer(), custom_id=sa.LargeBinary(), content=sa.LargeBinary()
        ),
        sa.Column("failed", sa.Boolean()),
        *keys("batch_lines", ("batch_id", "number"), batch_id="batches"),
    )
