from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import Executable, bindparam, or_, select, tuple_

from billing.accounts.repository import of_tenant, tenants_with_ids
from billing.caching.prefixes import Prefix
from billing.caching.schemas import REMEMBERED_MS, CachePosting, CacheUse, Grant, Lease, Span
from billing.caching.tables import cache_uses, leases
from billing.clock import from_milliseconds, milliseconds
from billing.ids import ids_from, new_id
from billing.prices.ttl import ttl_name
from billing.store.transaction import Insert, Page, PageRequest, Transaction, values_of

_SWEPT_AT_ONCE = 5000

_DELETE_OUTGROWN = leases.delete().where(
    leases.c.tenant_id == bindparam("owner"),
    leases.c.tip == bindparam("inner_tip"),
    leases.c.start >= bindparam("outer_start"),
    leases.c.expires_ms <= bindparam("outer_expires_ms"),
    or_(leases.c.start > bindparam("outer_start"), leases.c.stop < bindparam("outer_stop")),
)


class _Row(Struct):
    id: str
    start: int
    stop: int
    ttl: int
    expires_ms: int


class _ListedRow(_Row):
    tenant_id: str
    model: str
    request_id: str


class _WholeRow(_Row):
    prefix: Prefix


async def add_cache_postings(tx: Transaction, by_request: Mapping[str, Sequence[CachePosting]]) -> None:
    """The caller has locked the tenants, so that no purge slips in between."""
    postings = [(request_id, one) for request_id, own in by_request.items() for one in own]
    if uses := [values_of(one.use) for _, one in postings if one.use]:
        await tx.connection.execute(cache_uses.insert(), uses)
    if not (tenant_ids := {one.grant.prefix.tenant_id for _, one in postings if one.grant}):
        return
    epochs = {tenant.id: tenant.cache_epoch for tenant in await tenants_with_ids(tx, tenant_ids)}
    rows: list[dict[str, Any]] = []
    outgrown: list[dict[str, Any]] = []
    for request_id, posting in postings:
        if (grant := posting.grant) and grant.prefix.epoch == epochs[grant.prefix.tenant_id]:
            rows += (_row(grant.prefix, span, request_id, tx.now) for span in grant.spans)
            outgrown += _outgrown(grant, posting.earlier_stops)
    if rows:
        await tx.connection.execute(tx.upsert(leases, _renew), rows)
        await tx.connection.execute(_DELETE_OUTGROWN, outgrown)


def _row(prefix: Prefix, span: Span, request_id: str, now: datetime) -> dict[str, Any]:
    return values_of(span) | {
        "id": new_id("lease", now),
        "tenant_id": prefix.tenant_id,
        "model": prefix.model,
        "tip": prefix.fingerprint(span.stop),
        "request_id": request_id,
        "prefix": prefix.up_to(span.stop, prefix.message_count),
    }


def _outgrown(grant: Grant, earlier_stops: list[int]) -> Iterator[dict[str, Any]]:
    """So that a conversation has one row, and not one for each turn."""
    for span in grant.spans:
        for stop in (*(one for one in earlier_stops if span.start < one < span.stop), span.stop):
            outer = {f"outer_{name}": getattr(span, name) for name in ("start", "stop", "expires_ms")}
            yield {"owner": grant.prefix.tenant_id, "inner_tip": grant.prefix.fingerprint(stop), **outer}


def _renew(insert: Insert) -> Executable:
    return insert.on_conflict_do_update(
        index_elements=("tenant_id", "tip", "start"),
        set_={name: insert.excluded[name] for name in ("ttl", "expires_ms", "request_id")},
        where=tuple_(insert.excluded.expires_ms, insert.excluded.ttl)
        > tuple_(leases.c.expires_ms, leases.c.ttl),
    )


async def list_leases(tx: Transaction, page: PageRequest, *, tenant_id: str | None = None) -> Page[Lease]:
    is_live = leases.c.expires_ms > milliseconds(tx.now)
    rows = await tx.page(leases, _ListedRow, page, is_live, *await of_tenant(tx, leases, tenant_id))
    listed = [
        Lease(
            row.id,
            row.tenant_id,
            row.model,
            row.start if row.start < row.stop else 0,  # a snapshot's is on all before it
            row.stop,
            ttl_name(row.ttl),
            from_milliseconds(row.expires_ms),
            row.request_id,
        )
        for row in rows.data
    ]
    return Page(listed, rows.next_cursor)


async def tenants_with_leases(tx: Transaction) -> list[str]:
    is_live = leases.c.expires_ms > milliseconds(tx.now)
    return list(await tx.connection.scalars(select(leases.c.tenant_id).where(is_live).distinct()))


async def list_grants(tx: Transaction, page: PageRequest) -> Page[Grant]:
    rows = await tx.page(leases, _WholeRow, page)
    grants = [Grant(row.prefix, [Span(row.start, row.stop, row.ttl, row.expires_ms)]) for row in rows.data]
    return Page(grants, rows.next_cursor)


async def last_to_end(tx: Transaction, model: str) -> tuple[Prefix, datetime] | None:
    """The prefix and the end of the model's live lease that ends last."""
    query = (
        select(leases.c.prefix, leases.c.expires_ms)
        .where(leases.c.model == model, leases.c.expires_ms > milliseconds(tx.now))
        .order_by(leases.c.expires_ms.desc())
    )
    row = (await tx.connection.execute(query.limit(1))).first()
    return (row.prefix, from_milliseconds(row.expires_ms)) if row else None


async def list_uses(
    tx: Transaction, page: PageRequest, tenant_id: str, start: datetime, end: datetime
) -> Page[CacheUse]:
    in_range = cache_uses.c.id >= ids_from("use", start), cache_uses.c.id < ids_from("use", end)
    return await tx.page(cache_uses, CacheUse, page, cache_uses.c.tenant_id == tenant_id, *in_range)


async def delete_leases_of(tx: Transaction, tenant_id: str) -> None:
    await tx.connection.execute(leases.delete().where(leases.c.tenant_id == tenant_id))


async def delete_some_forgotten(tx: Transaction, uses_before: datetime) -> bool:
    """Whether there may be more. Only some go at once, since on SQLite usage waits meanwhile."""
    has_more = False
    for table, is_old in (
        (leases, leases.c.expires_ms <= milliseconds(tx.now) - REMEMBERED_MS),
        (cache_uses, cache_uses.c.id < ids_from("use", uses_before)),
    ):
        some = select(table.c.id).where(is_old).limit(_SWEPT_AT_ONCE)
        deleted = await tx.connection.execute(table.delete().where(table.c.id.in_(some), is_old))
        has_more |= deleted.rowcount == _SWEPT_AT_ONCE
    return has_more
