"""Plans, promotions, invoices, credit notes, alerts, the outbox and what is known of Stripe."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, make_append_only, required

revision = "0005"
down_revision = "0004"

TEXT, JSON, INTEGER = sa.Text(), sa.JSON(), sa.Integer()


def upgrade() -> None:
    _tenants()
    _plans_and_promotions()
    _invoices()
    _credit_notes_and_numbers()
    _outside_world()


def _optional(**types: sa.types.TypeEngine[Any]) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type) for name, column_type in types.items()]


def _unique(table: str, *columns: str) -> sa.UniqueConstraint:
    return sa.UniqueConstraint(*columns, name="_".join(("uq", table, *columns)))


def _tenants() -> None:
    for column in (
        *_optional(suspension_cause=TEXT, plan_id=TEXT, low_balance=AMOUNT, tax_percent=AMOUNT),
        *_optional(legal_name=TEXT, address=TEXT, email=TEXT, tax_id=TEXT),
        sa.Column("plan_limits", JSON, nullable=False, server_default="{}"),
    ):
        op.add_column("tenants", column)
    op.execute("UPDATE tenants SET suspension_cause = 'operator' WHERE suspended_at IS NOT NULL")
    op.create_table(
        "books",
        *required(tenant_id=TEXT, closed_until=TIME),
        *keys("books", ("tenant_id",), tenant_id="tenants"),
    )
    op.create_table(
        "billing_settings",
        sa.Column("id", INTEGER, autoincrement=False),
        *required(settings=JSON),
        *keys("billing_settings"),
    )
    op.execute("INSERT INTO billing_settings VALUES (1, '{}')")


def _plans_and_promotions() -> None:
    op.create_table(
        "plans",
        *required(id=TEXT, name=TEXT, currency=TEXT, monthly_fee=AMOUNT, included_credit=AMOUNT),
        *required(discount_percent=AMOUNT, minimum_spend=AMOUNT, limits=JSON),
        *required(archived=sa.Boolean(), created_at=TIME),
        *keys("plans"),
    )
    op.create_table(
        "subscriptions",
        *required(id=TEXT, tenant_id=TEXT, plan_id=TEXT, starts_at=TIME),
        *_optional(ends_at=TIME),
        *keys("subscriptions", tenant_id="tenants", plan_id="plans"),
    )
    index("subscriptions", "tenant_id")
    op.create_table(
        "promotions",
        *required(id=TEXT, tenant_id=TEXT, amount=AMOUNT, reference=TEXT, starts_at=TIME, expires_at=TIME),
        *_optional(expired=AMOUNT),
        *keys("promotions", tenant_id="tenants"),
        _unique("promotions", "tenant_id", "reference"),
    )
    index("promotions", "expired", "expires_at")
    op.create_table(
        "promotion_draws",
        *required(promotion_id=TEXT, invoice_id=TEXT, amount=AMOUNT),
        *keys("promotion_draws", ("promotion_id", "invoice_id"), promotion_id="promotions"),
    )


def _invoices() -> None:
    frozen = [
        *required(id=TEXT, tenant_id=TEXT, currency=TEXT, timezone=TEXT, period_start=TIME, period_end=TIME),
        *required(seller=JSON, buyer=JSON, lines=JSON, cache_savings=JSON, statement=JSON, accruals=JSON),
        *required(subtotal=AMOUNT, tax=AMOUNT, total=AMOUNT, paid_from_balance=AMOUNT, amount_due=AMOUNT),
        *required(usage_cost=AMOUNT, promotion_used=AMOUNT, rounding=AMOUNT, created_at=TIME),
        *_optional(number=TEXT, note=TEXT, finalized_at=TIME, due_at=TIME),
    ]
    op.create_table(
        "invoices",
        *frozen,
        *required(status=TEXT, amount_remaining=AMOUNT, failed_payments=INTEGER),
        *_optional(paid_at=TIME, voided_at=TIME, payment_url=TEXT),
        *keys("invoices", tenant_id="tenants"),
        _unique("invoices", "number"),
    )
    index("invoices", "tenant_id", "id")
    index("invoices", "status", "due_at")
    _freeze_numbered_invoices(", ".join(column.name for column in frozen))

    op.add_column("usage_rollups", sa.Column("invoice_id", TEXT))
    uninvoiced = sa.text("invoice_id IS NULL")
    op.create_index(
        "ix_usage_rollups_tenant_id_start",
        "usage_rollups",
        ["tenant_id", "start"],
        postgresql_where=uninvoiced,
        sqlite_where=uninvoiced,
    )


def _freeze_numbered_invoices(columns: str) -> None:
    message = "a finalized invoice never changes"
    if op.get_bind().dialect.name == "sqlite":
        refuse = f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
    else:
        op.execute(
            "CREATE FUNCTION refuse_invoice_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
            f"RAISE '{message}' USING ERRCODE = 'integrity_constraint_violation'; END $$"
        )
        refuse = "EXECUTE FUNCTION refuse_invoice_change()"
    for name, event in (("update", f"UPDATE OF {columns}"), ("delete", "DELETE")):
        op.execute(
            f"CREATE TRIGGER invoice_refuses_{name} BEFORE {event} ON invoices "
            f"FOR EACH ROW WHEN (OLD.number IS NOT NULL) {refuse}"
        )


def _credit_notes_and_numbers() -> None:
    op.create_table(
        "credit_notes",
        *required(id=TEXT, tenant_id=TEXT, invoice_id=TEXT, number=TEXT, reason=TEXT, currency=TEXT),
        *required(subtotal=AMOUNT, tax=AMOUNT, total=AMOUNT, created_at=TIME),
        *_optional(reference=TEXT),
        *keys("credit_notes", tenant_id="tenants", invoice_id="invoices"),
        _unique("credit_notes", "number"),
    )
    index("credit_notes", "tenant_id", "id")
    make_append_only("credit_notes", "list of credit notes")
    op.create_table(
        "document_numbers",
        *required(series=TEXT, last=sa.BigInteger()),
        *keys("document_numbers", ("series",)),
    )
    op.execute("INSERT INTO document_numbers VALUES ('invoice', 0), ('credit_note', 0)")


def _outside_world() -> None:
    op.create_table(
        "outbox",
        *required(id=TEXT, topic=TEXT, subject=TEXT, version=INTEGER, failures=INTEGER, refusals=INTEGER),
        *required(due_at=TIME, created_at=TIME),
        *_optional(tenant_id=TEXT, last_error=TEXT, leased_until=TIME),
        *keys("outbox", tenant_id="tenants"),
        _unique("outbox", "topic", "subject"),
    )
    index("outbox", "topic", "due_at")
    op.create_table(
        "alerts",
        *required(id=TEXT, type=TEXT, occasion=TEXT, tenant_id=TEXT, data=JSON, created_at=TIME),
        *_optional(delivered_at=TIME),
        *keys("alerts", tenant_id="tenants"),
        _unique("alerts", "type", "occasion"),
    )
    index("alerts", "tenant_id", "id")
    op.create_table(
        "stripe_customers",
        *required(tenant_id=TEXT, mode=TEXT, asked_at=TIME, former_ids=TEXT),
        *_optional(customer_id=TEXT),
        *keys("stripe_customers", ("tenant_id", "mode"), tenant_id="tenants"),
    )
    op.create_table("stripe_events", *required(id=TEXT, type=TEXT, received_at=TIME), *keys("stripe_events"))
