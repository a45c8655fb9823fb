from litestar import Router, delete, get, post
from litestar.params import FromPath, JSONBody

from billing.accounts import repository, service
from billing.accounts.schemas import ApiKey, IssuedKey, NewKey, NewTenant, Tenant
from billing.ledger import service as ledger
from billing.ledger.repository import list_entries
from billing.ledger.schemas import LedgerEntry, NewCredit
from billing.store.transaction import Page
from gateway.http.dependencies import InjectedPage, InjectedServices


@post("/tenants")
async def create_tenant(services: InjectedServices, data: JSONBody[NewTenant]) -> Tenant:
    async with services.change() as tx:
        return await service.create_tenant(tx, data)


@get("/tenants")
async def list_tenants(services: InjectedServices, page: InjectedPage) -> Page[Tenant]:
    async with services.database.read() as tx:
        return await repository.list_tenants(tx, page)


@get("/tenants/{tenant_id:str}")
async def get_tenant(services: InjectedServices, tenant_id: FromPath[str]) -> Tenant:
    async with services.database.read() as tx:
        return await repository.get_tenant(tx, tenant_id)


@post("/tenants/{tenant_id:str}/keys")
async def create_key(
    services: InjectedServices, tenant_id: FromPath[str], data: JSONBody[NewKey]
) -> IssuedKey:
    """The answer has the key's secret, which is never shown again."""
    async with services.change() as tx:
        return await service.issue_key(tx, tenant_id, data)


@get("/tenants/{tenant_id:str}/keys")
async def list_keys(services: InjectedServices, tenant_id: FromPath[str], page: InjectedPage) -> Page[ApiKey]:
    async with services.database.read() as tx:
        return await repository.list_keys(tx, tenant_id, page)


@delete("/keys/{key_id:str}", status_code=200)
async def revoke_key(services: InjectedServices, key_id: FromPath[str]) -> ApiKey:
    async with services.change() as tx:
        return await service.revoke_key(tx, key_id)


@post("/tenants/{tenant_id:str}/credits")
async def add_credit(
    services: InjectedServices, tenant_id: FromPath[str], data: JSONBody[NewCredit]
) -> LedgerEntry:
    """Sending the same `reference` again returns the first entry, and adds nothing."""
    async with services.change() as tx:
        return await ledger.add_credit(tx, tenant_id, data)


@get("/tenants/{tenant_id:str}/ledger")
async def list_ledger(
    services: InjectedServices, tenant_id: FromPath[str], page: InjectedPage
) -> Page[LedgerEntry]:
    async with services.database.read() as tx:
        return await list_entries(tx, tenant_id, page)


router = Router(
    "/",
    route_handlers=[
        create_tenant,
        list_tenants,
        get_tenant,
        create_key,
        list_keys,
        revoke_key,
        add_credit,
        list_ledger,
    ],
    tags=["Tenants"],
)
