"""The requests that a page's address chooses, for their list and their export alike."""

from typing import cast, get_args

from saltgate.admin_ui.visit import Visit
from saltgate.billing.metering.filters import Miss, RecordFilter, Span
from saltgate.billing.metering.query import parse_range
from saltgate.billing.metering.schemas import RecordStatus


def chosen_span(visit: Visit) -> Span:
    return parse_range(visit.query.get("from", ""), visit.query.get("to", ""), visit.zone.key)


def chosen_records(visit: Visit) -> RecordFilter:
    given = {name: value.strip() or None for name, value in visit.query.items()}
    return RecordFilter(
        model=given.get("model"),
        key_id=given.get("key_id"),
        status=cast(RecordStatus | None, visit.chosen("status", get_args(RecordStatus))),
        error=given.get("error"),
        miss=cast(Miss | None, visit.chosen("miss", get_args(Miss))),
        member=None if visit.own_tenant_id else given.get("member"),
        end_user=given.get("end_user"),
        tag=given.get("tag"),
    )
