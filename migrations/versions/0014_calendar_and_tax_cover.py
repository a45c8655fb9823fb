"""Budgets count in the billing time zone, and a tenant's row says what tax and expiry are still to come."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import product
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from alembic import op

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.store.columns import AmountColumn, TimeColumn
from saltgate.migrations.ddl import AMOUNT, TIME

revision = "0014"
down_revision = "0013"

_USUAL_MULTIPLIERS = {"default": "1", "reserved": "0", "priority": "2", "flex": "0.5", "batch": "0.5"}


def upgrade() -> None:
    op.add_column(
        "billing_settings", sa.Column("earlier_zones", sa.JSON, nullable=False, server_default="[]")
    )
    op.add_column("tenants", sa.Column("tax_covered", AMOUNT, nullable=False, server_default="0"))
    op.add_column("tenants", sa.Column("promotion_ends_at", TIME))
    op.add_column("tenants", sa.Column("promotion_lapsed_at", TIME))
    _fill_tenants()
    [(settings,)] = _rows("SELECT settings FROM billing_settings", settings=sa.JSON)
    _count_months_in(ZoneInfo(settings.get("timezone", "UTC")))


def _fill_tenants() -> None:
    covered: dict[str, Amount] = defaultdict(Amount)
    for tenant_id, cost, promoted in _rows(
        "SELECT tenant_id, usage_cost, promotion_used FROM invoices WHERE status IN ('finalized', 'paid')",
        usage_cost=AmountColumn,
        promotion_used=AmountColumn,
    ):
        covered[tenant_id] += cost - promoted
    for tenant_id, amount, expired in _rows(
        "SELECT tenant_id, amount, expired FROM promotions", amount=AmountColumn, expired=AmountColumn
    ):
        covered[tenant_id] += amount - (expired or Amount())
    tenants = sa.table("tenants", sa.column("id"), sa.column("tax_covered", AmountColumn))
    for tenant_id, amount in covered.items():
        op.execute(tenants.update().where(tenants.c.id == tenant_id).values(tax_covered=amount))
    theirs = "FROM promotions WHERE tenant_id = tenants.id"
    op.execute(
        f"UPDATE tenants SET promotion_ends_at = (SELECT min(expires_at) {theirs} AND expired IS NULL), "
        f"promotion_lapsed_at = (SELECT max(expires_at) {theirs} AND expired <> '0')"
    )


def _count_months_in(zone: ZoneInfo) -> None:
    """The totals were by month in UTC. What lies between the two midnights moves to the other month."""
    rows = _rows("SELECT month, owner_id, spent FROM monthly_spending", spent=AmountColumn)
    spent = defaultdict(Amount, {(month, owner_id): amount for month, owner_id, amount in rows})
    months = {int(month[:4]) * 12 + int(month[5:]) - 1 for month, _ in spent}
    for number in {month + later for month, later in product(months, (0, 1))}:
        ends = (datetime(number // 12, number % 12 + 1, 1, tzinfo=one).astimezone(UTC) for one in (UTC, zone))
        for start, owner_id, cost in _costs(*sorted(ends)):
            spent[f"{start.astimezone(UTC):%Y-%m}", owner_id] -= cost
            spent[f"{start.astimezone(zone):%Y-%m}", owner_id] += cost
    op.execute("DELETE FROM monthly_spending")
    op.bulk_insert(
        sa.table(
            "monthly_spending", sa.column("month"), sa.column("owner_id"), sa.column("spent", AmountColumn)
        ),
        [
            {"month": month, "owner_id": owner_id, "spent": amount}
            for (month, owner_id), amount in spent.items()
        ],
    )


def _costs(start: datetime, end: datetime) -> Iterator[tuple[datetime, str, Amount]]:
    """For each tenant and key. They come from the rollups, since records may have been pruned."""
    query = sa.text(
        "SELECT start, used.tenant_id, key_id, tier, meter, ttl, quantity, per_million, tier_multipliers "
        "FROM usage_rollups AS used JOIN prices ON prices.id = price_id "
        "WHERE start >= :start AND start < :end AND meter <> 'request'"
    ).bindparams(sa.bindparam("start", start, TimeColumn), sa.bindparam("end", end, TimeColumn))
    for row in op.get_bind().execute(
        query.columns(start=TimeColumn, per_million=sa.JSON, tier_multipliers=sa.JSON)
    ):
        multiplier = Amount((_USUAL_MULTIPLIERS | row.tier_multipliers)[row.tier])
        if row.meter == "cache_write":
            rate = Amount(row.per_million["cache_write"][row.ttl]) * max(multiplier, Amount(1))
        else:
            rate = Amount(row.per_million["input" if row.meter == "uncached" else row.meter]) * multiplier
        for owner_id in (row.tenant_id, row.key_id):
            yield row.start, owner_id, rate.per_million(row.quantity)


def _rows(query: str, **types: Any) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query).columns(**types)))
