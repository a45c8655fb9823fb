"""Finding records by their time of admission, which has no index."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement

from saltgate.billing.core.ids import first_id
from saltgate.billing.metering.tables import usage_records

# Records are found by their ids, which are made when a request arrives: a while before it is admitted.
ID_LEEWAY = timedelta(days=1)


def admitted_between(start: datetime | None, end: datetime | None) -> list[ColumnElement[bool]]:
    """The conditions for records in a half-open range. `None` is no bound."""
    columns, where = usage_records.c, list[ColumnElement[bool]]()
    if start:
        where += columns.created_at >= start, columns.id >= first_id("req", start - ID_LEEWAY)
    if end:
        where += columns.created_at < end, columns.id < first_id("req", end + ID_LEEWAY)
    return where
