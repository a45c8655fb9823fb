"""Records of single requests, and their transcripts. A tenant's routes read types that have no member."""

from typing import Any

from litestar import Response, Router, get, put
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, JSONBody

from saltgate.billing.activity.status import (
    RunningPage,
    RunningRequest,
    TenantRunningPage,
    TenantRunningRequest,
)
from saltgate.billing.content.transcripts import service as transcripts
from saltgate.billing.content.transcripts.schemas import Retention, Transcript, TranscriptRead
from saltgate.billing.core.errors import ForbiddenError
from saltgate.billing.core.store.transaction import Page
from saltgate.billing.metering import repository
from saltgate.billing.metering.schemas import (
    RecordPage,
    TenantRecord,
    TenantRecordPage,
    UsageRecord,
)
from saltgate.billing.operations.transcripts import change_retention
from saltgate.gateway.admin.record_filters import FILTERS, InjectedSpan, Wanted
from saltgate.gateway.admin.scope import Actor, Db, OneTenant, TenantScope
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices

_RUNNING = "The request is still running, and has no record yet."


@get("/requests", dependencies=FILTERS)
async def list_requests(
    db: Db, page: InjectedPage, tenant_scope: TenantScope, span: InjectedSpan, wanted: Wanted
) -> RecordPage:
    """The records of requests that have ended, chosen by when they were admitted."""
    return await db.read(repository.list_records, page, tenant_scope, span, wanted)


@get("/requests/running")
async def list_running_requests(
    services: InjectedServices, page: InjectedPage, tenant_scope: TenantScope
) -> RunningPage:
    """The requests that have been admitted and have not ended, on all workers."""
    return await services.status.running(page, tenant_scope)


@get("/requests/{request_id:str}", responses={202: ResponseSpec(RunningRequest, False, _RUNNING)})
async def get_request(
    services: InjectedServices, tenant_scope: TenantScope, request_id: FromPath[str]
) -> Response[UsageRecord]:
    """One request's record, by the id that the tenant saw in the response and in `x-request-id`."""
    return _found(await services.status.find(request_id, tenant_scope))


@get("/requests/{request_id:str}/transcript")
async def read_transcript(db: Db, request_id: FromPath[str]) -> Transcript:
    """The prompt and reply, if the tenant has them kept. The reading is audited, and the tenant sees it."""
    return await db.change(transcripts.read_transcript, request_id, own_tenant_id=None)


@get("/requests", dependencies=FILTERS)
async def list_own_requests(
    db: Db, page: InjectedPage, tenant_scope: OneTenant, span: InjectedSpan, wanted: Wanted
) -> TenantRecordPage:
    """The records of requests that have ended, chosen by when they were admitted."""
    return await db.read(repository.list_tenant_records, page, tenant_scope, span, wanted)


@get("/requests/running")
async def list_own_running_requests(
    services: InjectedServices, page: InjectedPage, tenant_scope: OneTenant
) -> TenantRunningPage:
    """The requests that have been admitted and have not ended."""
    return (await services.status.running(page, tenant_scope)).for_tenant()


@get("/requests/{request_id:str}", responses={202: ResponseSpec(TenantRunningRequest, False, _RUNNING)})
async def get_own_request(
    services: InjectedServices, tenant_scope: OneTenant, request_id: FromPath[str]
) -> Response[TenantRecord]:
    """One request's record, by the id in its response and in `x-request-id`."""
    return _found((await services.status.find(request_id, tenant_scope)).for_tenant())


@get("/requests/{request_id:str}/transcript")
async def read_own_transcript(
    db: Db, request: TenantRequest, tenant_scope: OneTenant, request_id: FromPath[str]
) -> Transcript:
    """The prompt and reply. The key needs `transcript_access`, and the reading is audited."""
    _require_access(request)
    return await db.change(transcripts.read_transcript, request_id, own_tenant_id=tenant_scope)


@get("/transcripts/retention")
async def get_retention(db: Db, tenant_scope: OneTenant) -> Retention:
    return await db.read(transcripts.get_retention, tenant_scope)


@put("/transcripts/retention")
async def set_retention(
    services: InjectedServices,
    request: TenantRequest,
    actor: Actor,
    tenant_scope: OneTenant,
    data: JSONBody[Retention],
) -> Retention:
    """Have prompts and replies kept, or not. Any older than that go. The key needs `transcript_access`."""
    _require_access(request)
    await change_retention(services.database, services.change(actor), tenant_scope, data)
    return data


@get("/transcripts/reads")
async def list_reads(db: Db, tenant_scope: OneTenant, page: InjectedPage) -> Page[TranscriptRead]:
    """Each reading of one of the tenant's transcripts, the operator's too."""
    return await db.read(transcripts.list_reads, tenant_scope, page)


def _found(request: UsageRecord | TenantRecord | RunningRequest | TenantRunningRequest) -> Response[Any]:
    return Response(request, status_code=202 if request.status == "running" else 200)


def _require_access(request: TenantRequest) -> None:
    """Otherwise whoever held one of a tenant's keys could read what is sent with all the others."""
    if not request.auth.key.transcript_access:
        raise ForbiddenError("This key lacks 'transcript_access'. An owner can grant it in the portal.")


operator_router = Router(
    "/", route_handlers=[list_requests, list_running_requests, get_request, read_transcript], tags=["Usage"]
)
account_router = Router(
    "/",
    route_handlers=[
        list_own_requests,
        list_own_running_requests,
        get_own_request,
        read_own_transcript,
        get_retention,
        set_retention,
        list_reads,
    ],
    tags=["Usage"],
)
