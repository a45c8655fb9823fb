"""Cache leases, the history that advice is made from, and when a tenant's cache was last purged."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tenants", sa.Column("cache_purged_at", TIME))
    op.create_table(
        "leases",
        *required(id=sa.Text(), tenant_id=sa.Text(), model=sa.Text(), tip=sa.Text()),
        *required(start=sa.Integer(), stop=sa.Integer(), ttl=sa.BigInteger(), expires_ms=sa.BigInteger()),
        *required(request_id=sa.Text(), prefix=sa.JSON()),
        *keys("leases", tenant_id="tenants"),
        sa.UniqueConstraint("tenant_id", "tip", "start", name="uq_leases_tenant_id_tip_start"),
    )
    index("leases", "tenant_id", "id")
    index("leases", "expires_ms")
    op.create_table(
        "cache_uses",
        *required(id=sa.Text(), tenant_id=sa.Text(), key_id=sa.Text(), price_id=sa.Text()),
        *required(at_ms=sa.BigInteger(), block_size=sa.Integer(), trail=sa.Text(), marked=sa.Integer()),
        *required(tokens=sa.JSON(), reads=sa.JSON(), writes=sa.JSON()),
        *keys("cache_uses", tenant_id="tenants"),
    )
    index("cache_uses", "tenant_id", "id")
