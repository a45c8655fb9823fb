"""Storing, listing and purging leases, and the prompts kept for advice."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Executable, bindparam, or_, select, tuple_

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked, of_tenant, save_tenant, tenants_with_ids
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.schemas import REMEMBERED_MS, CachePosting, CacheUse, Grant, Lease, LeaseSpan
from saltgate.billing.caching.tables import cache_uses, leases
from saltgate.billing.core.clock import from_milliseconds, milliseconds
from saltgate.billing.core.ids import ids_from, new_id
from saltgate.billing.core.store.transaction import Insert, Page, PageRequest, Transaction, values_of
from saltgate.billing.prices.ttl import ttl_name

_SWEPT_AT_ONCE = 5000

_DELETE_SUPERSEDED = leases.delete().where(
    leases.c.tenant_id == bindparam("owner"),
    leases.c.tip == bindparam("inner_tip"),
    leases.c.start >= bindparam("outer_start"),
    leases.c.expires_ms <= bindparam("outer_expires_ms"),
    or_(leases.c.start > bindparam("outer_start"), leases.c.stop < bindparam("outer_stop")),
)


class _ListedRow(LeaseSpan, frozen=True):
    id: str
    tenant_id: str
    model: str
    request_id: str


class _WholeRow(LeaseSpan, frozen=True):
    id: str
    prefix: Prefix


async def add_cache_postings(tx: Transaction, by_request: Mapping[str, Sequence[CachePosting]]) -> None:
    """Store leases and uses. The caller has locked the tenants, so that no purge slips in between."""
    postings = [(request_id, one) for request_id, own in by_request.items() for one in own]
    if uses := [values_of(one.use) for _, one in postings if one.use]:
        await tx.connection.execute(cache_uses.insert(), uses)
    if not (tenant_ids := {one.grant.prefix.tenant_id for _, one in postings if one.grant}):
        return
    epochs = {tenant.id: tenant.cache_epoch for tenant in await tenants_with_ids(tx, tenant_ids)}
    rows: list[dict[str, Any]] = []
    superseded: list[dict[str, Any]] = []
    for request_id, posting in postings:
        if (grant := posting.grant) and grant.prefix.epoch == epochs[grant.prefix.tenant_id]:
            rows += (_row(grant.prefix, span, request_id, tx.now) for span in grant.spans)
            superseded += _superseded(grant, posting.earlier_stops)
    if rows:
        await tx.connection.execute(tx.upsert(leases, _renew), rows)
        await tx.connection.execute(_DELETE_SUPERSEDED, superseded)


def _row(prefix: Prefix, span: LeaseSpan, request_id: str, now: datetime) -> dict[str, Any]:
    return values_of(span) | {
        "id": new_id("lease", now),
        "tenant_id": prefix.tenant_id,
        "model": prefix.model,
        "tip": prefix.hash_at(span.stop),
        "request_id": request_id,
        "prefix": prefix.up_to(span.stop, prefix.message_count),
    }


def _superseded(grant: Grant, earlier_stops: list[int]) -> Iterator[dict[str, Any]]:
    """Parameters to delete the leases inside the grant's, so that a conversation has only one row."""
    for span in grant.spans:
        for stop in (*(one for one in earlier_stops if span.start < one < span.stop), span.stop):
            outer = {f"outer_{name}": getattr(span, name) for name in ("start", "stop", "expires_ms")}
            yield {"owner": grant.prefix.tenant_id, "inner_tip": grant.prefix.hash_at(stop), **outer}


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
    grants = [
        Grant(row.prefix, [LeaseSpan(row.start, row.stop, row.ttl, row.expires_ms)]) for row in rows.data
    ]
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


async def delete_some_expired_leases(tx: Transaction, uses_before: datetime) -> bool:
    """Delete a few old leases and uses, as usage may wait meanwhile. Return whether there may be more."""
    is_forgotten = leases.c.expires_ms <= milliseconds(tx.now) - REMEMBERED_MS
    is_old = cache_uses.c.id < ids_from("use", uses_before)
    has_more = await tx.delete_some(leases.c.id, _SWEPT_AT_ONCE, is_forgotten)
    return await tx.delete_some(cache_uses.c.id, _SWEPT_AT_ONCE, is_old) or has_more


async def cache_epochs(tx: Transaction) -> dict[str, int]:
    """The epoch of each tenant that was ever purged."""
    purged = await tx.all(tenants, Tenant, tenants.c.cache_purged_at.is_not(None))
    return {tenant.id: tenant.cache_epoch for tenant in purged}


async def purge_cache(tx: Transaction, tenant_id: str) -> Tenant:
    tenant = await end_cache(tx, tenant_id)
    await audit(tx, "cache.purge", tenant.id, tenant.id)
    return tenant


async def end_cache(tx: Transaction, tenant_id: str) -> Tenant:
    """Delete the tenant's leases and change its salts, so nothing reaches what it had cached."""
    tenant = await get_tenant_locked(tx, tenant_id)
    after_the_last = from_milliseconds(tenant.cache_epoch) + timedelta(milliseconds=1)
    await save_tenant(tx, tenant := replace(tenant, cache_purged_at=max(tx.now, after_the_last)))
    await tx.delete(leases, leases.c.tenant_id == tenant.id)
    return tenant
