"""Queries of tenants and keys."""

from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple, Self

from sqlalchemy import ColumnElement, Table, literal, or_, select

from saltgate.billing.accounts.old_secrets import working_secrets
from saltgate.billing.accounts.schemas import ApiKey, HashedKey, ListedKey, LockedTenant, Tenant
from saltgate.billing.accounts.tables import admin_keys, api_keys, old_secrets, tenants
from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.store.columns import AddAmounts, AmountColumn
from saltgate.billing.core.store.installation import next_revision
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching, values_of


async def add_tenant(tx: Transaction, tenant: Tenant) -> None:
    await tx.add(tenants, tenant, billing_epoch=0, revision=await next_revision(tx))


async def save_tenant(tx: Transaction, tenant: Tenant) -> None:
    """Store the tenant under a new revision. The caller has locked it."""
    await tx.save(tenants, tenant, revision=await next_revision(tx))


async def mark_tenant_changed(tx: Transaction, tenant_id: str, **values: object) -> None:
    """Set `values` on a tenant that the caller has locked, and have workers fetch it again."""
    await tx.update(tenants, tenants.c.id == tenant_id, revision=await next_revision(tx), **values)


async def add_tax_covered(tx: Transaction, tenant_id: str, change: Amount) -> None:
    if change:
        covered = AddAmounts(tenants.c.tax_covered, literal(change, AmountColumn))
        await mark_tenant_changed(tx, tenant_id, tax_covered=covered)


async def close_epoch(tx: Transaction, tenant_id: str) -> None:
    """Start a new billing epoch. Later usage goes into new rollups, so the present ones never change."""
    await tx.update(tenants, tenants.c.id == tenant_id, billing_epoch=tenants.c.billing_epoch + 1)


async def get_tenant(tx: Transaction, tenant_id: str) -> Tenant:
    return await tx.get(tenants, Tenant, tenant_id)


async def tenant_with_external_id(tx: Transaction, external_id: str) -> Tenant | None:
    return await tx.first(tenants, Tenant, tenants.c.external_id == external_id)


async def tenant_id_of(tx: Transaction, reference: str) -> str:
    """The id of the tenant that has `reference` as its id, name or external id."""
    if (found := await tenant_with_external_id(tx, reference)) is None:
        return await tx.id_of(tenants, reference)
    namesakes = tenants.c.id != found.id, or_(tenants.c.name == reference, tenants.c.id == reference)
    if other := await tx.first(tenants, Tenant, *namesakes):
        raise InvalidInputError(f"{reference!r} could mean {other.id} or, as an external id, {found.id}.")
    return found.id


async def of_tenant(tx: Transaction, table: Table, tenant_id: str | None) -> list[ColumnElement[bool]]:
    """The filter for one tenant's rows, or for everyone's. A mistyped id is an error, not an empty list."""
    return [] if tenant_id is None else [table.c.tenant_id == (await get_tenant(tx, tenant_id)).id]


async def list_tenants(tx: Transaction, page: PageRequest, *, external_id: str | None = None) -> Page[Tenant]:
    return await tx.page(tenants, Tenant, page, *matching(tenants, external_id=external_id))


async def search_tenants(tx: Transaction, text: str, page: PageRequest) -> Page[Tenant]:
    ids = (column == text for column in tenants.c["id", "external_id", "stripe_customer_id"])
    return await tx.page(tenants, Tenant, page, or_(tenants.c.name.icontains(text, autoescape=True), *ids))


async def tenants_with_ids(tx: Transaction, tenant_ids: Iterable[str]) -> list[Tenant]:
    return await tx.all(tenants, Tenant, tenants.c.id.in_(tenant_ids))


async def tenants_changed_since(tx: Transaction, revision: int) -> list[Tenant]:
    return await tx.all(tenants, Tenant, tenants.c.revision > revision)


async def lock_tenants(tx: Transaction, tenant_ids: Iterable[str] | None) -> dict[str, LockedTenant]:
    """Lock these tenants, or all, until commit. Call it before `next_revision`, which locks too."""
    # In order of id, so that two transactions cannot each wait for the other.
    query = select(*(tenants.c[field.name] for field in fields(LockedTenant))).order_by(tenants.c.id)
    if tenant_ids is not None:
        query = query.where(tenants.c.id.in_(tenant_ids))
    rows = await tx.connection.execute(query.with_for_update(key_share=True))
    return {row.id: LockedTenant(*row) for row in rows}


async def get_tenant_locked(tx: Transaction, tenant_id: str) -> Tenant:
    await lock_tenants(tx, [tenant_id])
    return await get_tenant(tx, tenant_id)


async def add_key(tx: Transaction, key: ApiKey, secret_hash: bytes) -> None:
    await tx.add(api_keys, key, secret_hash=secret_hash, revision=await next_revision(tx))


async def save_key(tx: Transaction, key: ApiKey, **more: object) -> None:
    await tx.save(api_keys, key, revision=await next_revision(tx), **more)


async def get_key(tx: Transaction, key_id: str, *, tenant_id: str | None = None) -> ApiKey:
    return await tx.get(api_keys, ApiKey, key_id, *matching(api_keys, tenant_id=tenant_id))


async def key_with_hash(tx: Transaction, secret_hash: bytes) -> ApiKey | None:
    """The key, live or not, that has this secret or had it before a rotation."""
    had_it = select(old_secrets.c.key_id).where(old_secrets.c.secret_hash == secret_hash).scalar_subquery()
    return await tx.first(
        api_keys, ApiKey, or_(api_keys.c.secret_hash == secret_hash, api_keys.c.id == had_it)
    )


async def get_key_locked(tx: Transaction, key_id: str) -> ApiKey:
    await lock_tenants(tx, [(await get_key(tx, key_id)).tenant_id])
    return await get_key(tx, key_id)


async def get_listed_key(tx: Transaction, key_id: str, *, tenant_id: str | None = None) -> ListedKey:
    [key] = await _listed(tx, [await get_key(tx, key_id, tenant_id=tenant_id)])
    return key


async def list_keys(tx: Transaction, tenant_id: str, request: PageRequest) -> Page[ListedKey]:
    page = await tx.page(api_keys, ApiKey, request, *await of_tenant(tx, api_keys, tenant_id))
    return Page(await _listed(tx, page.data), page.next_cursor)


async def _listed(tx: Transaction, keys: list[ApiKey]) -> list[ListedKey]:
    old = await working_secrets(tx, api_keys.c.id.in_([key.id for key in keys]))
    return [ListedKey(**values_of(key), old_secrets=list(old[key.id].values())) for key in keys]


async def live_keys(
    tx: Transaction, *, tenant_id: str | None = None, name: str | None = None
) -> list[ApiKey]:
    unexpired = or_(api_keys.c.expires_at.is_(None), api_keys.c.expires_at > tx.now)
    wanted = matching(api_keys, tenant_id=tenant_id, name=name)
    return await tx.all(api_keys, ApiKey, api_keys.c.revoked_at.is_(None), unexpired, *wanted)


async def keys_changed_since(tx: Transaction, revision: int) -> list[HashedKey]:
    is_changed = api_keys.c.revision > revision
    columns = api_keys.c[(*ApiKey.__struct_fields__, "secret_hash")]
    rows = (await tx.connection.execute(select(*columns).where(is_changed))).mappings().all()
    old = await working_secrets(tx, is_changed)
    return [HashedKey(**row, old_secrets=old[row["id"]]) for row in rows]


async def admin_key_hash(tx: Transaction) -> bytes | None:
    live = select(admin_keys.c.secret_hash).where(admin_keys.c.revoked_at.is_(None))
    found: bytes | None = await tx.connection.scalar(live)
    return found


async def was_ever_admin_key(tx: Transaction, secret_hash: bytes) -> bool:
    query = select(admin_keys.c.id).where(admin_keys.c.secret_hash == secret_hash)
    return await tx.connection.scalar(query) is not None


async def set_admin_key_hash(tx: Transaction, key_id: str, secret_hash: bytes) -> None:
    await next_revision(tx)
    await tx.update(admin_keys, admin_keys.c.revoked_at.is_(None), revoked_at=tx.now)
    row = {"id": key_id, "secret_hash": secret_hash, "created_at": tx.now}
    await tx.connection.execute(admin_keys.insert(), row)


class NamesById(NamedTuple):
    """The current names of tenants and keys, by id."""

    tenants: dict[str, str]
    keys: dict[str, str]

    @classmethod
    async def read(cls, tx: Transaction, tenant_id: str | None) -> Self:
        queries = (
            select(tenants.c.id, tenants.c.name).where(*matching(tenants, id=tenant_id)),
            select(api_keys.c.id, api_keys.c.name).where(*matching(api_keys, tenant_id=tenant_id)),
        )
        return cls(*[{row.id: row.name for row in await tx.connection.execute(query)} for query in queries])
