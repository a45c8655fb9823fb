"""`add_cache_postings` as parts of the single statement that posts usage on PostgreSQL.

A statement does not see its own writes, and may change a row only once. So what the leases of one batch do to
each other is worked out beforehand.
"""

from collections import defaultdict
from datetime import datetime

from msgspec.structs import replace

from saltgate.billing.caching.rows import (
    LeaseRow,
    PostingsByRequest,
    Superseded,
    grants_in,
    rows_of,
    superseded_by,
    uses_in,
)
from saltgate.billing.caching.tables import cache_uses
from saltgate.billing.core.clock import from_milliseconds

_USE = ", ".join(column.name for column in cache_uses.c if column.name != "snapshots")
_LEASE = ", ".join(LeaseRow.__struct_fields__)

USES = f"""
uses AS (
    INSERT INTO cache_uses ({_USE}, snapshots)
    SELECT {_USE}, coalesce(snapshots, 'null') FROM usual, json_populate_recordset(NULL::cache_uses, $uses)
)"""

PURGES = """,
        jsonb_object_agg(id, date_trunc('milliseconds', coalesce(cache_purged_at, 'epoch'))) AS purges"""
"""A further column of `usual`: when each tenant's cache epoch began."""

# FOR UPDATE checks a superseded lease again, since it may have been renewed during the wait for the tenant.
# IS TRUE keeps the planner from the index of expiries.
LEASES = f"""
current_grants AS (
    SELECT granted, superseded FROM usual, json_to_recordset($leases)
        AS given (tenant_id text, purged_at timestamptz, granted json, superseded json)
    WHERE purged_at = (purges ->> tenant_id)::timestamptz
),
new_leases AS (SELECT lease.* FROM current_grants, json_populate_recordset(NULL::leases, granted) AS lease),
renewed AS (
    INSERT INTO leases ({_LEASE}) SELECT {_LEASE} FROM new_leases
    ON CONFLICT (tenant_id, tip, start)
    DO UPDATE SET (ttl, expires_ms, request_id) = (excluded.ttl, excluded.expires_ms, excluded.request_id)
    WHERE (excluded.expires_ms, excluded.ttl) > (leases.expires_ms, leases.ttl)
),
deleted AS (
    DELETE FROM leases WHERE id = ANY (ARRAY(
        SELECT inside.id FROM current_grants, json_to_recordset(superseded) AS given (
            owner text, inner_tip text, outer_start integer, outer_stop integer, outer_expires_ms bigint
        ), LATERAL (
            SELECT id FROM leases WHERE tenant_id = owner AND tip = inner_tip AND start >= outer_start
            AND (expires_ms <= outer_expires_ms) IS TRUE AND (start > outer_start OR stop < outer_stop)
            AND (tenant_id, tip, start) NOT IN (SELECT tenant_id, tip, start FROM new_leases)
            FOR UPDATE
        ) AS inside
    ))
)"""


class _Grants:
    """Those of one tenant in one cache epoch."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, int], LeaseRow] = {}
        self._superseded: dict[str, set[Superseded]] = defaultdict(set)

    def grant(self, row: LeaseRow) -> None:
        first = self._rows.setdefault((row.tip, row.start), row)
        if (row.expires_ms, row.ttl) > (first.expires_ms, first.ttl):
            renewed = replace(first, ttl=row.ttl, expires_ms=row.expires_ms, request_id=row.request_id)
            self._rows[row.tip, row.start] = renewed

    def supersede(self, leases: Superseded) -> None:
        self._superseded[leases.inner_tip].add(leases)

    def tables(self) -> dict[str, object]:
        by_tip = self._superseded
        kept = [row for row in self._rows.values() if not any(one.includes(row) for one in by_tip[row.tip])]
        return {"granted": kept, "superseded": [one for some in by_tip.values() for one in some]}


def tables_for(by_request: PostingsByRequest, now: datetime) -> dict[str, object]:
    by_epoch: dict[tuple[str, int], _Grants] = defaultdict(_Grants)
    for request_id, grant, earlier_stops in grants_in(by_request):
        grants = by_epoch[grant.prefix.tenant_id, grant.prefix.epoch]
        for row in rows_of(grant, request_id, now):
            grants.grant(row)
        for superseded in superseded_by(grant, earlier_stops):
            grants.supersede(superseded)
    leases = [
        {"tenant_id": tenant_id, "purged_at": from_milliseconds(epoch), **grants.tables()}
        for (tenant_id, epoch), grants in by_epoch.items()
    ]
    return {name: rows for name, rows in (("uses", uses_in(by_request)), ("leases", leases)) if rows}
