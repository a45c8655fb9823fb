from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET

from saltgate.billing.accounts import keys, playground_keys, repository
from saltgate.billing.accounts.schemas import ApiKey, KeyChange, ListedKey, NewKey, RotatedKey, Rotation
from saltgate.billing.core.store.transaction import Page, values_of
from saltgate.gateway.admin.scope import Db, TenantScope, Warnings
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices


class KeyToCreate(NewKey, frozen=True, forbid_unknown_fields=True):
    """A new key. With `secret_sha256`, the SHA-256 in hex of a key from elsewhere, that is its secret."""

    secret_sha256: str | None = None


class CreatedKey(ApiKey, frozen=True):
    """A key with its secret, which is not stored and cannot be shown again. An imported one's is null."""

    secret: str | None


class RotationResult(RotatedKey, frozen=True):
    """A key with its new secret, and the old ones that still work."""

    warnings: Warnings = UNSET


@post("/tenants/{tenant_id:str}/keys")
async def create_key(
    services: InjectedServices, db: Db, tenant_id: FromPath[str], data: JSONBody[KeyToCreate]
) -> CreatedKey:
    """Issue a key, or import one by its hash. The answer has an issued key's secret."""
    new = NewKey(*(getattr(data, name) for name in NewKey.__struct_fields__))
    if data.secret_sha256 is None:
        return CreatedKey(**values_of(await db.change(keys.issue_key, tenant_id, new)))
    admin_hash = services.config.admin_key_hash
    key = await db.change(keys.import_key, tenant_id, new, data.secret_sha256, fixed_admin_hash=admin_hash)
    return CreatedKey(**values_of(key), secret=None)


@get("/tenants/{tenant_id:str}/keys")
async def list_keys(db: Db, tenant_id: FromPath[str], page: InjectedPage) -> Page[ListedKey]:
    return await db.read(repository.list_keys, tenant_id, page)


@get("/keys/{key_id:str}")
async def get_key(db: Db, tenant_scope: TenantScope, key_id: FromPath[str]) -> ListedKey:
    return await db.read(repository.get_listed_key, key_id, tenant_id=tenant_scope)


@patch("/keys/{key_id:str}")
async def update_key(db: Db, key_id: FromPath[str], data: JSONBody[KeyChange]) -> ApiKey:
    return await db.change(keys.update_key, key_id, data)


@post("/keys/{key_id:str}/rotate", status_code=200)
async def rotate_key(db: Db, key_id: FromPath[str], data: JSONBody[Rotation]) -> RotationResult:
    """Give the key a new secret. Its id, limits and usage stay."""
    return await db.change_with_warnings(RotationResult, keys.rotate_key, key_id, data)


@delete("/keys/{key_id:str}", status_code=200)
async def revoke_key(db: Db, key_id: FromPath[str]) -> ApiKey:
    return await db.change(keys.revoke_key, key_id)


@post("/keys/{key_id:str}/restore", status_code=200)
async def restore_key(db: Db, key_id: FromPath[str]) -> ApiKey:
    """Undo the revocation of a playground's key, which has no secret. Its limits and spending stay."""
    return await db.change(playground_keys.restore_key, key_id)


router = Router(
    "/",
    route_handlers=[create_key, list_keys, get_key, update_key, rotate_key, revoke_key, restore_key],
    tags=["Keys"],
)
