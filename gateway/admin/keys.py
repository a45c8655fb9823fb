from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, JSONBody

from billing.accounts import keys, repository
from billing.accounts.schemas import ApiKey, IssuedKey, KeyChange, NewKey, Rotation
from billing.store.transaction import Page
from gateway.admin.scope import Actor, TenantScope
from gateway.http.dependencies import InjectedPage, InjectedServices


@post("/tenants/{tenant_id:str}/keys")
async def create_key(
    services: InjectedServices, actor: Actor, tenant_id: FromPath[str], data: JSONBody[NewKey]
) -> IssuedKey:
    """The answer has the key's secret, which is never shown again."""
    async with services.change(actor) as tx:
        return await keys.issue_key(tx, tenant_id, data)


@get("/tenants/{tenant_id:str}/keys")
async def list_keys(services: InjectedServices, tenant_id: FromPath[str], page: InjectedPage) -> Page[ApiKey]:
    async with services.database.read() as tx:
        return await repository.list_keys(tx, tenant_id, page)


@get("/keys/{key_id:str}")
async def get_key(services: InjectedServices, tenant_scope: TenantScope, key_id: FromPath[str]) -> ApiKey:
    async with services.database.read() as tx:
        return await repository.get_key(tx, key_id, tenant_id=tenant_scope)


@patch("/keys/{key_id:str}")
async def update_key(
    services: InjectedServices, actor: Actor, key_id: FromPath[str], data: JSONBody[KeyChange]
) -> ApiKey:
    async with services.change(actor) as tx:
        return await keys.update_key(tx, key_id, data)


@post("/keys/{key_id:str}/rotate", status_code=200)
async def rotate_key(
    services: InjectedServices, actor: Actor, key_id: FromPath[str], data: JSONBody[Rotation]
) -> IssuedKey:
    """Give the key a new secret. Its id, limits and usage stay."""
    async with services.change(actor) as tx:
        return await keys.rotate_key(tx, key_id, data)


@delete("/keys/{key_id:str}", status_code=200)
async def revoke_key(services: InjectedServices, actor: Actor, key_id: FromPath[str]) -> ApiKey:
    async with services.change(actor) as tx:
        return await keys.revoke_key(tx, key_id)


router = Router(
    "/", route_handlers=[create_key, list_keys, get_key, update_key, rotate_key, revoke_key], tags=["Keys"]
)
