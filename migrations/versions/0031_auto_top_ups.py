"""Automatic top-up: each tenant's terms and saved card, and the charges."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0031"
down_revision = "0030"

TEXT = sa.Text()


def upgrade() -> None:
    op.create_table(
        "auto_top_ups",
        *required(id=TEXT, status=TEXT, terms=sa.JSON(), card=sa.JSON()),
        *required(card_serial=sa.Integer(), last_serial=sa.Integer()),
        *(
            sa.Column(name, TEXT)
            for name in ("cause", "detail", "charge_id", "payment_method_id", "customer_id")
        ),
        sa.Column("lowered_threshold", AMOUNT),
        *keys("auto_top_ups", id="tenants"),
    )
    index("auto_top_ups", "payment_method_id")
    op.create_table(
        "auto_top_up_charges",
        *required(id=TEXT, tenant_id=TEXT, status=TEXT, amount=AMOUNT, month=TEXT),
        *required(payment_method_id=TEXT, customer_id=TEXT, created_at=TIME),
        sa.Column("payment_intent_id", TEXT),
        *keys("auto_top_up_charges", tenant_id="tenants"),
    )
    index("auto_top_up_charges", "tenant_id", "id")
