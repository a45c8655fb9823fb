"""`post_usage` as a single PostgreSQL statement, for the usual case.

A reply waits for its commit, and this takes one round trip where the general path takes eight, and a tenth
of its processor time. It changes nothing if a record is already there, if a promotion of one of the tenants
lapsed after the earliest admission, or if there are receipts or names and one of the tenants was ever erased.
Nor does it if an end user was erased since that admission, if a new name has no room, or if a tenant's
revision changed while it waited for the lock, since it could not see a total that was opened meanwhile.
A property test in tests/billing/test_posting.py holds the two equal.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct

from saltgate.billing.accounts.settings import get_calendar
from saltgate.billing.core.amounts import Amount, encode_amount
from saltgate.billing.core.months import Calendar
from saltgate.billing.core.store.database import Database
from saltgate.billing.ledger.schemas import LedgerEntry, NewEntry
from saltgate.billing.ledger.service import new_entry
from saltgate.billing.metering.attribution import statement as by_name
from saltgate.billing.metering.rollups import roll_up
from saltgate.billing.metering.schemas import Posting, UsageRecord
from saltgate.billing.metering.spending import (
    BudgetTotal,
    EndUserTotal,
    Spending,
    Total,
    by_month,
    by_tenant,
    costs_of,
    need_the_calendar,
)
from saltgate.billing.metering.tables import usage_rollups


def _columns(struct: type[Struct], table: str = "") -> str:
    return ", ".join(f"{table}{name}" for name in struct.__struct_fields__)


_ROLLUP_KEY = ", ".join(column.name for column in usage_rollups.primary_key)
_IN_TOTAL = """FROM records
    WHERE total.owner_id IN (records.tenant_id, key_id) AND total.model IN ('', records.model)
    AND created_at >= starts_at AND created_at < ends_at"""
_USAGE = f"""
WITH new_entry AS (SELECT * FROM json_populate_recordset(NULL::ledger_entries, $3)),{{inputs}}
locked AS MATERIALIZED (
    SELECT id, spent, billing_epoch, erased_at, promotion_lapsed_at, revision FROM tenants
    WHERE id = ANY ($1::text[]) ORDER BY id FOR NO KEY UPDATE
),
usual AS MATERIALIZED (
    SELECT FROM locked WHERE revision = (SELECT tenants.revision FROM tenants WHERE tenants.id = locked.id)
    HAVING count(*) = cardinality($1) AND bool_or($6 < promotion_lapsed_at) IS NOT TRUE{{also}}
),
records AS (
    INSERT INTO usage_records ({_columns(UsageRecord)}, billing_epoch)
    SELECT {_columns(UsageRecord, "new_record.")}, locked.billing_epoch
    FROM usual, json_populate_recordset(NULL::usage_records, $2) AS new_record
    JOIN locked ON tenant_id = locked.id
    RETURNING tenant_id, key_id, model, created_at, cost
),
rollups AS (
    INSERT INTO usage_rollups ({_ROLLUP_KEY}, quantity)
    SELECT {_ROLLUP_KEY.replace("billing_epoch", "locked.billing_epoch")}, quantity
    FROM usual, json_populate_recordset(NULL::usage_rollups, $4) JOIN locked ON tenant_id = locked.id
    ON CONFLICT ({_ROLLUP_KEY}) DO UPDATE SET quantity = usage_rollups.quantity + excluded.quantity
),
entries AS (
    INSERT INTO ledger_entries ({_columns(LedgerEntry)}) SELECT {_columns(LedgerEntry)} FROM usual, new_entry
),
balances AS (
    UPDATE tenants SET balance = balance - amount, spent = spent + amount FROM usual, new_entry
    WHERE tenants.id = tenant_id AND tenants.id = ANY ($1)
),
monthly AS (
    INSERT INTO monthly_spending (month, owner_id, spent)
    SELECT month, owner_id, spent FROM usual, json_populate_recordset(NULL::monthly_spending, $5)
    ON CONFLICT (month, owner_id) DO UPDATE SET spent = monthly_spending.spent + excluded.spent
    RETURNING month, owner_id, spent
),
budgets AS (
    UPDATE budget_spending AS total SET spent = spent + (SELECT sum(cost) {_IN_TOTAL})
    FROM usual WHERE owner_id = ANY ($7::text[]) AND EXISTS (SELECT {_IN_TOTAL})
    RETURNING total.*
)"""
_RECEIPTS = """,
kept AS (
    INSERT INTO receipts (tenant_id, key_hash, fingerprint, request_id, reply, expires_at)
    SELECT tenant_id, decode(key_hash, 'base64'), decode(fingerprint, 'base64'), request_id,
        decode(reply, 'base64'), expires_at
    FROM usual, json_to_recordset({parameter}) AS receipt (
        tenant_id text, key_hash text, fingerprint text, request_id text, reply text, expires_at timestamptz
    )
    ON CONFLICT (tenant_id, key_hash) DO UPDATE SET (fingerprint, request_id, reply, expires_at)
        = (excluded.fingerprint, excluded.request_id, excluded.reply, excluded.expires_at)
)"""
_TOTALS = """
SELECT spent::text, NULL AS month, tenant_id, owner_id, model, starts_at, ends_at FROM budgets
UNION ALL
SELECT spent::text, month, NULL, owner_id, NULL, NULL, NULL FROM monthly
UNION ALL
SELECT (spent + coalesce(amount, 0))::text, '', NULL, locked.id, NULL, NULL, NULL
FROM usual, locked LEFT JOIN new_entry ON tenant_id = locked.id
"""
_NEVER_ERASED = " AND count(erased_at) = 0"

_Spent = msgspec.defstruct("_Spent", [*Total._fields, "spent"])
_encoder = msgspec.json.Encoder(enc_hook=encode_amount)


@cache
def _statement(*, has_names: bool, has_receipts: bool) -> str:
    also = _NEVER_ERASED if has_names or has_receipts else ""
    receipts = _RECEIPTS.format(parameter="$10" if has_names else "$8") if has_receipts else ""
    if not has_names:
        return _USAGE.format(inputs="", also=also) + receipts + _TOTALS
    usage = _USAGE.format(inputs=by_name.INPUT, also=also + by_name.CONDITION)
    return usage + by_name.WRITES + receipts + _TOTALS + by_name.TOTALS


async def post_in_one_statement(database: Database, postings: Sequence[Posting]) -> Spending | None:
    """Post as `post_usage` does, or change nothing and return `None` if this is not the usual case."""
    if any(posting.cache for posting in postings):
        return None  # beside a prompt that is worth caching, the round trips are nothing
    records, now = [posting.record for posting in postings], database.clock()
    currencies = {record.tenant_id: record.currency for record in records}
    costs, calendar = costs_of(records), Calendar()
    if need_the_calendar(costs):
        async with database.read() as tx:
            calendar = await get_calendar(tx)
    tables: list[object] = [
        records,
        [
            new_entry(now, tenant_id, currencies[tenant_id], NewEntry("usage", -cost))
            for tenant_id, cost in by_tenant(costs).items()
        ],
        roll_up((record, 0) for record in records),
        [_Spent(*total, cost) for total, cost in by_month(costs, calendar).items()],
    ]
    parameters = [
        _array(currencies),
        *[_encoder.encode(table).decode() for table in tables],
        min(record.created_at for record in records).isoformat(),
        _array({*currencies, *(record.key_id for record in records)}),
    ]
    if named := [record for record in records if record.is_attributed]:
        parameters += [_encoder.encode(table).decode() for table in by_name.tables_for(named, calendar)]
    if receipts := [posting.receipt for posting in postings if posting.receipt]:
        parameters.append(_encoder.encode(receipts).decode())
    statement = _statement(has_names=bool(named), has_receipts=bool(receipts))
    rows = await database.commit_statement(statement, *parameters)
    return {_total(*row): Amount(spent) for spent, *row in rows} or None


def _array(ids: Iterable[str]) -> str:
    """Ids as the text of an array, since the driver is slow to adapt a list."""
    return "{" + ",".join(ids) + "}"


def _total(month: str | None, tenant_id: str, owner: str, *rest: Any) -> Total | BudgetTotal | EndUserTotal:
    if month is None:
        return BudgetTotal(tenant_id, owner, *rest)
    return EndUserTotal(tenant_id, month, owner) if tenant_id else Total(month, owner)
