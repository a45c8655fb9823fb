"""Which records a list or an export covers. Both take their conditions from here, so that they agree."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from sqlalchemy import JSON, ColumnElement, literal, type_coerce

from saltgate.billing.caching.schemas import MissReason
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.columns import ListHas
from saltgate.billing.core.store.transaction import matching
from saltgate.billing.metering.attribution.names import wanted_name
from saltgate.billing.metering.schemas import RecordStatus
from saltgate.billing.metering.tables import usage_records, usage_rollups

Miss = Literal[MissReason, "any"]
Span = tuple[datetime | None, datetime | None]

MISS_REASON: ColumnElement[str] = type_coerce(usage_records.c.cache, JSON)["miss", "reason"].as_string()
"""Why a record's prompt missed the cache, or NULL."""


class RecordFilter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the records must have. `None` is no condition."""

    model: str | None = None
    key_id: str | None = None
    status: RecordStatus | None = None
    error: str | None = None
    miss: Miss | None = None
    member: str | None = None
    end_user: str | None = None
    tag: str | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        where = matching(usage_records, model=self.model, key_id=self.key_id, member=self.member)
        where += matching(
            usage_records, status=self.status, error=self.error, end_user=wanted_name(self.end_user)
        )
        if tag := wanted_name(self.tag):
            where.append(ListHas(usage_records.c.tags, literal(tag)))
        if self.miss:
            where.append(MISS_REASON.is_not(None) if self.miss == "any" else MISS_REASON.in_([self.miss]))
        return where

    def rollup_conditions(self) -> list[ColumnElement[bool]]:
        for name in ("status", "error", "miss", "end_user", "tag"):
            if getattr(self, name):
                raise InvalidInputError.of(name, "applies to single requests, and this format has only sums.")
        return matching(usage_rollups, model=self.model, key_id=self.key_id, member=self.member)


ALL_RECORDS = RecordFilter()
