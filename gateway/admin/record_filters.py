"""The parameters that choose among requests, for their lists and their export alike."""

from typing import Annotated

from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery, QueryParameter, SkipValidation

from saltgate.billing.metering.filters import Miss, RecordFilter, Span
from saltgate.billing.metering.query import parse_range
from saltgate.billing.metering.schemas import RecordStatus
from saltgate.gateway.admin.scope import IsOperator
from saltgate.gateway.admin.usage import EndUser, From, Tag, Timezone, To
from saltgate.gateway.errors import invalid
from saltgate.gateway.http.dependencies import InjectedServices

InjectedSpan = NamedDependency[SkipValidation[Span]]
Wanted = NamedDependency[SkipValidation[RecordFilter]]

_MISS = "Only those that missed the cache for this reason, or for `any`."
_MEMBER = "Only those that this member served, or tried last. For the operator alone."


def _span(services: InjectedServices, start: From = "", end: To = "", timezone: Timezone = "") -> Span:
    return parse_range(start, end, timezone or services.catalog.timezone)


def _wanted(
    is_operator: IsOperator,
    model: FromQuery[str] = "",
    key_id: FromQuery[str] = "",
    status: FromQuery[RecordStatus | None] = None,
    error: Annotated[str, QueryParameter(description="Only those that failed with this code.")] = "",
    miss: Annotated[Miss | None, QueryParameter(description=_MISS)] = None,
    member: Annotated[str, QueryParameter(description=_MEMBER)] = "",
    end_user: EndUser = "",
    tag: Tag = "",
) -> RecordFilter:
    if member and not is_operator:
        raise invalid("member", "There is no parameter 'member' on this route.")
    return RecordFilter(
        model=model or None,
        key_id=key_id or None,
        status=status,
        error=error or None,
        miss=miss,
        member=member or None,
        end_user=end_user or None,
        tag=tag or None,
    )


FILTERS = {"span": Provide(_span, sync_to_thread=False), "wanted": Provide(_wanted, sync_to_thread=False)}
