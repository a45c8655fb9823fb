"""Storing and reading transcripts. There is no way to read one that is not audited."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, select, true

from saltgate.billing.accounts import repository
from saltgate.billing.accounts.audit import AuditEvent, audit, audit_events
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.content.erased import is_erased
from saltgate.billing.content.transcripts.encoding import decode
from saltgate.billing.content.transcripts.schemas import NewTranscript, Retention, Transcript, TranscriptRead
from saltgate.billing.content.transcripts.tables import transcripts
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching

QUOTA_BYTES = 2**30  # for each tenant; its oldest make room
LEAST_BYTES = 2**14  # what a transcript counts for, so that the quota bounds their number too
DELETED_AT_ONCE = 100

_columns = transcripts.c


class _Reading(Struct, frozen=True):
    reader: Literal["operator", "tenant"]


async def get_retention(tx: Transaction, tenant_id: str) -> Retention:
    return Retention((await repository.get_tenant(tx, tenant_id)).transcript_hours)


async def set_retention(tx: Transaction, tenant_id: str, retention: Retention) -> None:
    """What is past the new retention can no longer be read. `operations/transcripts.py` also deletes it."""
    tenant = await repository.get_tenant_locked(tx, tenant_id)
    await repository.save_tenant(tx, replace(tenant, transcript_hours=retention.hours))
    await audit(
        tx, "transcript.retention", tenant_id, tenant_id, retention, before=Retention(tenant.transcript_hours)
    )


async def store_transcripts(tx: Transaction, tenant_id: str, new: Sequence[NewTranscript]) -> None:
    """Store those that the tenant still wants. Storing one again changes nothing."""
    # An erasure and an opt-out wait for this lock, and recording usage does not.
    its_row = select(tenants.c.id).where(tenants.c.id == tenant_id)
    await tx.connection.execute(its_row.with_for_update(read=True, key_share=True))
    if (hours := (await get_retention(tx, tenant_id)).hours) is None:
        return
    theirs = _columns.tenant_id == tenant_id
    total = await tx.connection.scalar(select(func.max(_columns.bytes_so_far)).where(theirs)) or 0
    for one in new:
        if not await is_erased(tx, tenant_id, one.began_at, is_batch=one.is_batch):
            total += max(len(one.content), LEAST_BYTES)
            await tx.add_new(
                transcripts,
                id=one.request_id,
                tenant_id=tenant_id,
                ended_at=one.ended_at,
                expires_at=one.ended_at + timedelta(hours=hours),
                bytes_so_far=total,
                content=one.content,
            )
    await tx.delete(transcripts, theirs, _columns.bytes_so_far <= total - QUOTA_BYTES)


async def has_transcript(tx: Transaction, request_id: str, tenant: Tenant) -> bool:
    query = select(_columns.id).where(_columns.id == request_id, _is_live(tx, tenant))
    return await tx.connection.scalar(query) is not None


async def read_transcript(tx: Transaction, request_id: str, *, own_tenant_id: str | None) -> Transcript:
    """A transcript for its tenant, or with no `own_tenant_id` for the operator. Show it only after commit."""
    query = select(transcripts).where(*matching(transcripts, id=request_id, tenant_id=own_tenant_id))
    if is_id(request_id) and (row := (await tx.connection.execute(query)).first()):
        tenant = await repository.get_tenant(tx, row.tenant_id)
        if await has_transcript(tx, request_id, tenant):
            reading = _Reading("tenant" if own_tenant_id else "operator")
            await audit(tx, "transcript.read", tenant.id, request_id, reading)
            expires_at = min(row.expires_at, row.ended_at + timedelta(hours=tenant.transcript_hours or 0))
            content = decode(row.content)
            return Transcript(request_id, tenant.id, expires_at, content.prompt, content.reply)
    raise NotFoundError(
        f"There is no transcript of {request_id!r}. A request has one only if its tenant had turned "
        "transcripts on, from just after its end until it expires."
    )


async def list_reads(tx: Transaction, tenant_id: str, page: PageRequest) -> Page[TranscriptRead]:
    """Who has read the tenant's transcripts. The operator's staff and addresses are not its to know."""
    wanted = matching(audit_events, tenant_id=tenant_id, action="transcript.read")
    events = await tx.page(audit_events, AuditEvent, page, *wanted)
    return Page(list(map(_read_of, events.data)), events.next_cursor)


async def delete_some_expired_transcripts(tx: Transaction) -> bool:
    """Delete a batch of expired transcripts, and return whether there may be more."""
    return await tx.delete_some(_columns.id, DELETED_AT_ONCE, _columns.expires_at <= tx.now)


async def delete_some_unwanted_transcripts(tx: Transaction, tenant_id: str) -> bool:
    """Delete a batch of those past the tenant's present retention, and return whether there may be more."""
    tenant = await repository.get_tenant(tx, tenant_id)
    unwanted = _columns.tenant_id == tenant_id, _is_past_retention(tx, tenant)
    return await tx.delete_some(_columns.id, DELETED_AT_ONCE, *unwanted)


def _is_live(tx: Transaction, tenant: Tenant) -> ColumnElement[bool]:
    is_theirs = _columns.tenant_id == tenant.id
    return is_theirs & (_columns.expires_at > tx.now) & ~_is_past_retention(tx, tenant)


def _is_past_retention(tx: Transaction, tenant: Tenant) -> ColumnElement[bool]:
    hours = tenant.transcript_hours
    return true() if hours is None else _columns.ended_at <= tx.now - timedelta(hours=hours)


def _read_of(event: AuditEvent) -> TranscriptRead:
    by = event.actor if event.details["reader"] == "tenant" else "operator"
    return TranscriptRead(event.id, event.target_id, by, event.created_at)
