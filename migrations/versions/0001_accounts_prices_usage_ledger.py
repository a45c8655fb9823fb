"""Accounts, prices, usage and the ledger."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

AMOUNT = sa.Numeric().with_variant(sa.Text(), "sqlite")
TIME = sa.DateTime(timezone=True)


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
        *_required(id=sa.Text(), name=sa.Text(), currency=sa.Text(), billing=sa.Text(), balance=AMOUNT),
        *_required(billing_epoch=sa.Integer(), created_at=TIME),
        *_keys("tenants"),
    )
    op.create_table(
        "api_keys",
        *_required(id=sa.Text(), tenant_id=sa.Text(), name=sa.Text(), hint=sa.Text()),
        *_required(secret_hash=sa.LargeBinary(), created_at=TIME, revision=sa.BigInteger()),
        sa.Column("revoked_at", TIME),
        *_keys("api_keys", tenant_id="tenants"),
        sa.UniqueConstraint("secret_hash", name="uq_api_keys_secret_hash"),
    )
    _index("api_keys", "tenant_id", "id")
    _index("api_keys", "revision")
    op.create_table(
        "admin_keys",
        *_required(id=sa.Text(), secret_hash=sa.LargeBinary(), created_at=TIME),
        sa.Column("revoked_at", TIME),
        *_keys("admin_keys"),
    )


def _prices() -> None:
    op.create_table(
        "prices",
        *_required(id=sa.Text(), model=sa.Text(), currency=sa.Text(), per_million=sa.JSON()),
        *_required(min_cache_tokens=sa.Integer(), starter=sa.Boolean()),
        *_required(effective_from=TIME, created_at=TIME, revision=sa.BigInteger()),
        sa.Column("tenant_id", sa.Text),
        sa.Column("implicit_ttl", sa.Text),
        sa.Column("withdrawn_at", TIME),
        *_keys("prices", tenant_id="tenants"),
    )
    _index("prices", "revision")


def _usage() -> None:
    references = {"tenant_id": "tenants", "key_id": "api_keys", "price_id": "prices"}
    op.create_table(
        "usage_records",
        *_required(id=sa.Text(), tenant_id=sa.Text(), key_id=sa.Text(), model=sa.Text(), route=sa.Text()),
        *_required(status=sa.Text(), tier=sa.Text(), tokens=sa.JSON(), price_id=sa.Text(), cost=AMOUNT),
        *_required(currency=sa.Text(), billing_epoch=sa.Integer(), created_at=TIME, finished_at=TIME),
        *_keys("usage_records", **references),
    )
    _index("usage_records", "tenant_id", "id")
    line = [
        *_required(tenant_id=sa.Text(), start=TIME, billing_epoch=sa.Integer(), key_id=sa.Text()),
        *_required(model=sa.Text(), tier=sa.Text(), price_id=sa.Text(), meter=sa.Text(), ttl=sa.Text()),
    ]
    op.create_table(
        "usage_rollups",
        *line,
        *_required(quantity=sa.BigInteger()),
        *_keys("usage_rollups", tuple(column.name for column in line), **references),
    )
    _index("usage_rollups", "start")


def _ledger() -> None:
    op.create_table(
        "ledger_entries",
        *_required(id=sa.Text(), tenant_id=sa.Text(), kind=sa.Text(), debit=sa.Text(), credit=sa.Text()),
        *_required(amount=AMOUNT, currency=sa.Text(), created_at=TIME),
        sa.Column("reference", sa.Text),
        *_keys("ledger_entries", tenant_id="tenants"),
        sa.UniqueConstraint(
            "tenant_id", "kind", "reference", name="uq_ledger_entries_tenant_id_kind_reference"
        ),
    )
    _index("ledger_entries", "tenant_id", "id")
    if op.get_bind().dialect.name == "sqlite":
        for action in ("update", "delete"):
            op.execute(
                f"CREATE TRIGGER ledger_refuses_{action} BEFORE {action} ON ledger_entries "
                "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
            )
    else:
        op.execute(
            "CREATE FUNCTION refuse_ledger_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            "RAISE 'the ledger is append-only' USING ERRCODE = 'integrity_constraint_violation'; END $$"
        )
        op.execute(
            "CREATE TRIGGER ledger_refuses_change BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger_entries "
            "EXECUTE FUNCTION refuse_ledger_change()"
        )


def _required(**types: sa.types.TypeEngine[Any]) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name, column_type in types.items()]


def _keys(table: str, primary: tuple[str, ...] = ("id",), /, **references: str) -> list[sa.Constraint]:
    foreign = [
        sa.ForeignKeyConstraint([column], [f"{target}.id"], name=f"fk_{table}_{column}")
        for column, target in references.items()
    ]
    return [sa.PrimaryKeyConstraint(*primary, name=f"pk_{table}"), *foreign]


def _index(table: str, *columns: str) -> None:
    op.create_index("_".join(("ix", table, *columns)), table, columns)
