"""What a management key does to its tenant's ordinary keys."""

from litestar import Router, delete, patch, post
from litestar.params import FromPath, JSONBody

from saltgate.billing.accounts import own_keys
from saltgate.billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, Rotation
from saltgate.gateway.admin.keys import RotationResult
from saltgate.gateway.admin.scope import Db, OneTenant
from saltgate.gateway.http.access import NEEDS_MANAGEMENT_KEY


@post("/keys", opt=NEEDS_MANAGEMENT_KEY)
async def create_key(db: Db, tenant_scope: OneTenant, data: JSONBody[NewKey]) -> IssuedKey:
    """Issue an ordinary key. The answer has its secret. It needs a management key."""
    return await db.change(own_keys.issue_managed_key, tenant_scope, data)


@patch("/keys/{key_id:str}", opt=NEEDS_MANAGEMENT_KEY)
async def update_key(
    db: Db, tenant_scope: OneTenant, key_id: FromPath[str], data: JSONBody[KeyChange]
) -> ApiKey:
    """Change a key's name, expiry or limits. The tenant's limits still apply. It needs a management key."""
    return await db.change(own_keys.update_managed_key, tenant_scope, key_id, data)


@post("/keys/{key_id:str}/rotate", status_code=200, opt=NEEDS_MANAGEMENT_KEY)
async def rotate_key(
    db: Db, tenant_scope: OneTenant, key_id: FromPath[str], data: JSONBody[Rotation]
) -> RotationResult:
    """Give the key a new secret. Its id, limits and usage stay. It needs a management key."""
    return await db.change_with_warnings(
        RotationResult, own_keys.rotate_managed_key, tenant_scope, key_id, data
    )


@delete("/keys/{key_id:str}", status_code=200, opt=NEEDS_MANAGEMENT_KEY)
async def revoke_key(db: Db, tenant_scope: OneTenant, key_id: FromPath[str]) -> ApiKey:
    """End the key for good. It needs a management key."""
    return await db.change(own_keys.revoke_managed_key, tenant_scope, key_id)


router = Router("/", route_handlers=[create_key, update_key, rotate_key, revoke_key])
