"""Purchase order numbers, a draft's revision, and why a month's draft was not issued."""

import sqlalchemy as sa
from alembic import op

revision = "0026"
down_revision = "0025"


def upgrade() -> None:
    op.add_column("tenants", sa.Column("purchase_order", sa.Text()))
    for column in (
        sa.Column("purchase_order", sa.Text()),
        sa.Column("has_own_purchase_order", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("revision", sa.Integer(), nullable=False, server_default="1"),
        sa.Column("waits_for", sa.Text()),
    ):
        op.add_column("invoices", column)
    refuse = "EXECUTE FUNCTION refuse_invoice_change()"
    if op.get_bind().dialect.name == "sqlite":
        refuse = "BEGIN SELECT RAISE(ABORT, 'a finalized invoice never changes'); END"
    op.execute(
        "CREATE TRIGGER invoice_refuses_revision "
        "BEFORE UPDATE OF purchase_order, has_own_purchase_order, revision ON invoices "
        f"FOR EACH ROW WHEN (OLD.number IS NOT NULL) {refuse}"
    )
