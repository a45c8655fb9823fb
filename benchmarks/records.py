"""Millions of usage records, made in SQL. Through the API they would take hours."""

from datetime import datetime, timedelta

import asyncpg

MODEL = "mock"

# Spread evenly over the span and the tenants.
_RECORDS = """
INSERT INTO usage_records (id, tenant_id, key_id, model, route, status, tier, tokens, estimated, price_id,
    cost, currency, billing_epoch, created_at, finished_at)
SELECT 'req_' || lpad(to_hex((extract(epoch FROM at) * 1e6)::bigint), 14, '0') || lpad(to_hex(n), 14, '0'),
    ($4::text[])[1 + n % cardinality($4)], ($5::text[])[1 + n % cardinality($4)], $6, '/v1/chat/completions',
    'completed', 'default', '{"uncached": 104, "cache_read": 896, "cache_write": {}, "output": 10}', false,
    $7, 0.00002336, 'USD', 0, at, at
FROM generate_series(0, $1 - 1) AS n,
    LATERAL (SELECT $2::timestamptz + $3::interval * (n::float8 / $1)) t (at)
"""
_ROLLUPS = """
INSERT INTO usage_rollups (tenant_id, start, billing_epoch, key_id, model, tier, price_id, meter, ttl,
    quantity)
SELECT tenant_id, start, 0, key_id, model, tier, price_id, meter, '', requests * each
FROM (
    SELECT tenant_id, date_bin('15 minutes', created_at, $1) AS start, key_id, model, tier, price_id,
        count(*) AS requests
    FROM usage_records GROUP BY 1, 2, 3, 4, 5, 6
) AS quarters,
    (VALUES ('request', 1), ('uncached', 104), ('cache_read', 896), ('output', 10)) AS meters (meter, each)
"""


async def fill(
    database_url: str, records: int, keys: dict[str, str], price_id: str, start: datetime, span: timedelta
) -> None:
    connection = await asyncpg.connect(database_url)
    try:
        await connection.execute("SET session_replication_role = replica")  # skips the checks of foreign keys
        await connection.execute(
            _RECORDS, records, start, span, list(keys), list(keys.values()), MODEL, price_id
        )
        await connection.execute(_ROLLUPS, start)
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")
    finally:
        await connection.close()
