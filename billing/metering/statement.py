"""The text of the single statement, which has only the parts that its parameters call for.

It has no joins, so its one cached plan suits any number of records and rows. What differs by tenant is looked
up in a JSON object instead. Every write reads from `usual`, which has one row, or none if it declines.
"""

from collections.abc import Iterable
from functools import cache
from string import Template

from saltgate.billing.caching import statement as caching
from saltgate.billing.ledger.schemas import LedgerEntry
from saltgate.billing.metering.attribution import statement as by_name
from saltgate.billing.metering.rollups import Rollup
from saltgate.billing.metering.schemas import UsageRecord
from saltgate.billing.metering.tables import usage_rollups


def _listed(columns: Iterable[str]) -> str:
    return ", ".join(columns)


_RECORD = _listed(UsageRecord.__struct_fields__)
_ENTRY = _listed(LedgerEntry.__struct_fields__)
_ROLLUP = _listed(name for name in Rollup.__struct_fields__ if name != "billing_epoch")
_EPOCH = "(epochs ->> tenant_id)::integer"
_COST = "($costs::jsonb ->> id)::numeric"
_IN_TOTAL = """FROM new_records
    WHERE total.owner_id IN (new_records.tenant_id, key_id) AND total.model IN ('', new_records.model)
    AND created_at >= starts_at AND created_at < ends_at"""

# Counting the records has them parsed before the lock is taken.
_LOCK = """
new_records AS MATERIALIZED (SELECT * FROM json_populate_recordset(NULL::usage_records, $records)),
locked AS MATERIALIZED (
    SELECT id, spent, billing_epoch, erased_at, promotion_lapsed_at, cache_purged_at, revision FROM tenants
    WHERE id = ANY ($tenants::text[]) AND (SELECT count(*) FROM new_records) > 0
    ORDER BY id FOR NO KEY UPDATE
)"""
_USUAL = """
usual AS MATERIALIZED (
    SELECT jsonb_object_agg(id, billing_epoch) AS epochs{outputs} FROM locked
    WHERE revision = (SELECT tenants.revision FROM tenants WHERE tenants.id = locked.id)
    HAVING count(*) = cardinality($tenants) AND bool_or($earliest < promotion_lapsed_at) IS NOT TRUE{also}
)"""
_NEVER_ERASED = " AND count(erased_at) = 0"
_SAME_CALENDAR = """ AND $calendar::jsonb = (
        SELECT jsonb_build_object(
            'timezone', coalesce(settings ->> 'timezone', 'UTC'), 'earlier_zones', earlier_zones
        ) FROM billing_settings
    )"""
_USAGE = f"""
records AS (
    INSERT INTO usage_records ({_RECORD}, billing_epoch) SELECT {_RECORD}, {_EPOCH} FROM usual, new_records
),
rollups AS (
    INSERT INTO usage_rollups ({_ROLLUP}, billing_epoch)
    SELECT {_ROLLUP}, {_EPOCH} FROM usual, json_populate_recordset(NULL::usage_rollups, $rollups)
    ON CONFLICT ({_listed(usage_rollups.primary_key.columns.keys())})
    DO UPDATE SET quantity = usage_rollups.quantity + excluded.quantity
),
entries AS (
    INSERT INTO ledger_entries ({_ENTRY})
    SELECT {_ENTRY} FROM usual, json_populate_recordset(NULL::ledger_entries, $entries)
),
balances AS (
    UPDATE tenants SET balance = balance - {_COST}, spent = spent + {_COST}
    WHERE EXISTS (SELECT FROM usual) AND id = ANY ($tenants) AND $costs::jsonb ? id
),
monthly AS (
    INSERT INTO monthly_spending (month, owner_id, spent)
    SELECT month, owner_id, spent FROM usual, json_populate_recordset(NULL::monthly_spending, $monthly)
    ON CONFLICT (month, owner_id) DO UPDATE SET spent = monthly_spending.spent + excluded.spent
    RETURNING month, owner_id, spent
),
budgets AS (
    UPDATE budget_spending AS total SET spent = spent + (SELECT sum(cost) {_IN_TOTAL})
    WHERE EXISTS (SELECT FROM usual) AND owner_id = ANY ($owners::text[])
    AND (SELECT true {_IN_TOTAL} LIMIT 1)
    RETURNING total.*
)"""
_RECEIPTS = """
kept AS (
    INSERT INTO receipts (tenant_id, key_hash, fingerprint, request_id, reply, expires_at)
    SELECT tenant_id, decode(key_hash, 'base64'), decode(fingerprint, 'base64'), request_id,
        decode(reply, 'base64'), expires_at
    FROM usual, json_to_recordset($receipts) AS receipt (
        tenant_id text, key_hash text, fingerprint text, request_id text, reply text, expires_at timestamptz
    )
    ON CONFLICT (tenant_id, key_hash) DO UPDATE SET (fingerprint, request_id, reply, expires_at)
        = (excluded.fingerprint, excluded.request_id, excluded.reply, excluded.expires_at)
)"""
_TOTALS = f"""
SELECT spent, NULL AS month, tenant_id, owner_id, model, starts_at, ends_at FROM budgets
UNION ALL
SELECT spent, month, NULL, owner_id, NULL, NULL, NULL FROM monthly
UNION ALL
SELECT spent + coalesce({_COST}, 0), '', NULL, id, NULL, NULL, NULL FROM usual, locked
"""


@cache
def statement_for(parameters: tuple[str, ...]) -> str:
    """The statement that takes these named parameters, in this order."""

    def given(name: str, text: str) -> str:
        return text if name in parameters else ""

    content = {"receipts": _RECEIPTS, "names": by_name.WRITES, "uses": caching.USES, "leases": caching.LEASES}
    writes = [text for name, text in content.items() if name in parameters]
    also = given("calendar", _SAME_CALENDAR) + given("names", by_name.CONDITION)
    usual = _USUAL.format(
        outputs=given("leases", caching.PURGES), also=also + (_NEVER_ERASED if writes else "")
    )
    parts = filter(None, [given("names", by_name.INPUT), _LOCK, usual, _USAGE, *writes])
    whole = Template(f"WITH {','.join(parts)}{_TOTALS}{given('names', by_name.TOTALS)}")
    return whole.substitute({name: f"${number}" for number, name in enumerate(parameters, 1)})
