"""Storing, listing and purging leases, and the prompts kept for advice."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace
from sqlalchemy import Executable, bindparam, or_, select, tuple_

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked, of_tenant, save_tenant, tenants_with_ids
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.tables import tenants
from saltgate.billing.caching.prefixes import Prefix
from saltgate.billing.caching.rows import (
    LeaseRow,
    PostingsByRequest,
    Superseded,
    grants_in,
    rows_of,
    superseded_by,
    uses_in,
)
from saltgate.billing.caching.schemas import REMEMBERED_MS, CacheUse, Grant, Lease, LeaseSpan
from saltgate.billing.caching.tables import cache_uses, leases
from saltgate.billing.core.clock import from_milliseconds, milliseconds
from saltgate.billing.core.ids import ids_from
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


async def add_cache_postings(tx: Transaction, by_request: PostingsByRequest) -> None:
    """Store leases and uses. The caller has locked the tenants, so that no purge slips in between."""
    if uses := uses_in(by_request):
        await tx.connection.execute(cache_uses.insert(), list(map(values_of, uses)))
    if not (grants := grants_in(by_request)):
        return
    tenant_ids = {grant.prefix.tenant_id for _, grant, _ in grants}
    epochs = {tenant.id: tenant.cache_epoch for tenant in await tenants_with_ids(tx, tenant_ids)}
    rows: list[LeaseRow] = []
    superseded: list[Superseded] = []
    for request_id, grant, earlier_stops in grants:
        if grant.prefix.epoch == epochs[grant.prefix.tenant_id]:
            rows += rows_of(grant, request_id, tx.now)
            superseded += superseded_by(grant, earlier_stops)
    if rows:
        await tx.connection.execute(tx.upsert(leases, _renew), list(map(values_of, rows)))
        await tx.connection.execute(_DELETE_SUPERSEDED, list(map(values_of, superseded)))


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


async def list_grants(
    tx: Transaction, page: PageRequest, tenant_ids: Sequence[str] | None = None
) -> Page[Grant]:
    theirs = [] if tenant_ids is None else [leases.c.tenant_id.in_(tenant_ids)]
    rows = await tx.page(leases, _WholeRow, page, *theirs)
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
