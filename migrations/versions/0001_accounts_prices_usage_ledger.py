"""Accounts, prices, usage and the ledger."""

import secrets

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, make_append_only, required

revision = "0001"
down_revision = None


def upgrade() -> None:
    _installation()
    _accounts()
    _prices()
    _usage()
    _ledger()


def _installation() -> None:
    installation = op.create_table(
        "installation",
        sa.Column("id", sa.Integer, autoincrement=False),
        sa.Column("salt_secret", sa.LargeBinary, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.bulk_insert(installation, [{"id": 1, "salt_secret": secrets.token_bytes(32), "revision": 0}])


def _accounts() -> None:
    op.create_table(
        "tenants",
        *required(id=sa.Text(), name=sa.Text(), currency=sa.Text(), billing=sa.Text(), balance=AMOUNT),
        *required(billing_epoch=sa.Integer(), created_at=TIME),
        *keys("tenants"),
    )
    op.create_table(
        "api_keys",
        *required(id=sa.Text(), tenant_id=sa.Text(), name=sa.Text(), hint=sa.Text()),
        *required(secret_hash=sa.LargeBinary(), created_at=TIME, revision=sa.BigInteger()),
        sa.Column("revoked_at", TIME),
        *keys("api_keys", tenant_id="tenants"),
        sa.UniqueConstraint("secret_hash", name="uq_api_keys_secret_hash"),
    )
    index("api_keys", "tenant_id", "id")
    index("api_keys", "revision")
    op.create_table(
        "admin_keys",
        *required(id=sa.Text(), secret_hash=sa.LargeBinary(), created_at=TIME),
        sa.Column("revoked_at", TIME),
        *keys("admin_keys"),
    )


def _prices() -> None:
    op.create_table(
        "prices",
        *required(id=sa.Text(), model=sa.Text(), currency=sa.Text(), per_million=sa.JSON()),
        *required(min_cache_tokens=sa.Integer(), starter=sa.Boolean()),
        *required(effective_from=TIME, created_at=TIME, revision=sa.BigInteger()),
        sa.Column("tenant_id", sa.Text),
        sa.Column("implicit_ttl", sa.Text),
        sa.Column("withdrawn_at", TIME),
        *keys("prices", tenant_id="tenants"),
    )
    index("prices", "revision")


def _usage() -> None:
    references = {"tenant_id": "tenants", "key_id": "api_keys", "price_id": "prices"}
    op.create_table(
        "usage_records",
        *required(id=sa.Text(), tenant_id=sa.Text(), key_id=sa.Text(), model=sa.Text(), route=sa.Text()),
        *required(status=sa.Text(), tier=sa.Text(), tokens=sa.JSON(), price_id=sa.Text(), cost=AMOUNT),
        *required(currency=sa.Text(), billing_epoch=sa.Integer(), created_at=TIME, finished_at=TIME),
        *keys("usage_records", **references),
    )
    index("usage_records", "tenant_id", "id")
    line = [
        *required(tenant_id=sa.Text(), start=TIME, billing_epoch=sa.Integer(), key_id=sa.Text()),
        *required(model=sa.Text(), tier=sa.Text(), price_id=sa.Text(), meter=sa.Text(), ttl=sa.Text()),
    ]
    op.create_table(
        "usage_rollups",
        *line,
        *required(quantity=sa.BigInteger()),
        *keys("usage_rollups", tuple(column.name for column in line), **references),
    )
    index("usage_rollups", "start")


def _ledger() -> None:
    op.create_table(
        "ledger_entries",
        *required(id=sa.Text(), tenant_id=sa.Text(), kind=sa.Text(), debit=sa.Text(), credit=sa.Text()),
        *required(amount=AMOUNT, currency=sa.Text(), created_at=TIME),
        sa.Column("reference", sa.Text),
        *keys("ledger_entries", tenant_id="tenants"),
        sa.UniqueConstraint(
            "tenant_id", "kind", "reference", name="uq_ledger_entries_tenant_id_kind_reference"
        ),
    )
    index("ledger_entries", "tenant_id", "id")
    make_append_only("ledger_entries", "ledger")
