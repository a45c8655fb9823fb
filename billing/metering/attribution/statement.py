"""The parts that the single statement has only if some record has an end user or a tag.

`$usage_by_name` is the rows for `attributed_usage`, and `$names` what `attributed_spending` grows by.
"""

from collections.abc import Sequence

import msgspec

from saltgate.billing.core.months import Calendar
from saltgate.billing.metering.attribution.names import MOST_NAMES, OTHERS
from saltgate.billing.metering.attribution.rollups import (
    AttributedRollup,
    NameTotal,
    costs_by_name,
    roll_up_by_name,
)
from saltgate.billing.metering.attribution.tables import attributed_usage
from saltgate.billing.metering.schemas import UsageRecord

_COLUMNS = ", ".join(AttributedRollup.__struct_fields__)
_KEY = ", ".join(column.name for column in attributed_usage.primary_key)

INPUT = """
new_spending AS (
    SELECT * FROM json_to_recordset($names)
        AS given (tenant_id text, kind text, month text, name text, spent numeric)
)"""

# The counts' own check would refuse a name that has no room too, but with an error in the database's log.
# The look-ups are scalar so that each goes by its key, however few rows the planner expects of a table.
CONDITION = """
    AND NOT EXISTS (SELECT FROM erased_end_users WHERE tenant_id = ANY ($tenants) AND erased_at >= $earliest)
    AND NOT EXISTS (
        SELECT FROM new_spending AS given
        WHERE ($most::jsonb ->> given.kind)::integer <= (
            SELECT names FROM name_counts
            WHERE (tenant_id, kind, month) = (given.tenant_id, given.kind, given.month)
        ) AND (
            SELECT true FROM attributed_spending
            WHERE (tenant_id, kind, month, name) = (given.tenant_id, given.kind, given.month, given.name)
        ) IS NULL
    )"""

WRITES = f"""
usage_by_name AS (
    INSERT INTO attributed_usage AS total ({_COLUMNS})
    SELECT {_COLUMNS} FROM usual, json_populate_recordset(NULL::attributed_usage, $usage_by_name)
    ON CONFLICT ({_KEY})
    DO UPDATE SET quantity = total.quantity + excluded.quantity, cost = total.cost + excluded.cost
),
spending_by_name AS (
    INSERT INTO attributed_spending AS total (tenant_id, kind, month, name, spent, weight)
    SELECT tenant_id, kind, month, name, spent, spent FROM usual, new_spending
    ON CONFLICT (tenant_id, kind, month, name)
    DO UPDATE SET spent = total.spent + excluded.spent, weight = total.weight + excluded.weight
    RETURNING tenant_id, kind, month, name, spent, xmax = 0 AS is_new
),
counted AS (
    INSERT INTO name_counts AS total (tenant_id, kind, month, names, most)
    SELECT tenant_id, kind, month, count(*), ($most::jsonb ->> kind)::integer FROM spending_by_name
    WHERE is_new AND name != '{OTHERS}' GROUP BY tenant_id, kind, month
    ON CONFLICT (tenant_id, kind, month)
    DO UPDATE SET names = total.names + excluded.names, most = excluded.most
)"""

TOTALS = f"""UNION ALL
SELECT spent, month, tenant_id, name, NULL, NULL, NULL FROM spending_by_name
WHERE kind = 'end_user' AND name != '{OTHERS}'
"""

_Spent = msgspec.defstruct("_Spent", [*NameTotal._fields, "spent"])


def tables_for(records: Sequence[UsageRecord], calendar: Calendar) -> dict[str, object]:
    return {
        "usage_by_name": roll_up_by_name(records),
        "names": [_Spent(*total, cost) for total, cost in costs_by_name(records, calendar).items()],
        "most": MOST_NAMES,
    }
