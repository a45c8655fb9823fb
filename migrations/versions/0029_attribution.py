"""The end user and tags of a request, and usage by each."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import AMOUNT, TIME, index, keys, required

revision = "0029"
down_revision = "0028"


def upgrade() -> None:
    op.add_column("usage_records", sa.Column("end_user", sa.Text()))
    op.add_column("usage_records", sa.Column("tags", sa.JSON()))
    _partial_index("usage_records", "end_user IS NOT NULL", "tenant_id", "end_user", "id")

    text = sa.Text()
    line = dict.fromkeys(("key_id", "model", "tier", "price_id", "meter", "ttl"), text)
    op.create_table(
        "attributed_usage",
        *required(tenant_id=text, kind=text, name=text, start=TIME, **line),
        *required(quantity=sa.BigInteger(), cost=AMOUNT),
        *keys("attributed_usage", ("tenant_id", "kind", "name", "start", *line), tenant_id="tenants"),
    )
    _partial_index("attributed_usage", "meter = 'request'", "tenant_id", "kind", "start")
    op.create_table(
        "attributed_spending",
        *required(tenant_id=text, kind=text, month=text, name=text, spent=AMOUNT, weight=sa.Double()),
        *keys("attributed_spending", ("tenant_id", "kind", "month", "name"), tenant_id="tenants"),
    )
    index("attributed_spending", "tenant_id", "kind", "month", "weight")
    op.create_table(
        "name_counts",
        *required(tenant_id=text, kind=text, month=text, names=sa.Integer(), most=sa.Integer()),
        *keys("name_counts", ("tenant_id", "kind", "month"), tenant_id="tenants"),
        sa.CheckConstraint("names <= most", name="ck_name_counts_names"),
    )
    op.create_table(
        "erased_end_users",
        *required(tenant_id=text, erased_at=TIME, digest=sa.LargeBinary()),
        *keys("erased_end_users", ("tenant_id", "erased_at", "digest"), tenant_id="tenants"),
    )


def _partial_index(table: str, condition: str, *columns: str) -> None:
    name, where = "_".join(("ix", table, *columns)), sa.text(condition)
    op.create_index(name, table, columns, postgresql_where=where, sqlite_where=where)
