"""Who is asking, as dependencies. A handler that takes `tenant_scope` serves operators and tenants alike."""

from typing import Any

from litestar import Request
from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery

from billing.errors import NotFoundError
from gateway.http.access import TenantRequest

Actor = NamedDependency[str]
IsOperator = NamedDependency[bool]
TenantScope = NamedDependency[str | None]
OwnTenant = NamedDependency[str]


def _operator(request: Request[Any, Any, Any]) -> str:
    return f"admin-key@{request.client.host if request.client else 'unknown'}"


def _key(request: TenantRequest) -> str:
    return f"key:{request.auth.key.id}"


def _any_tenant(tenant_id: FromQuery[str | None] = None) -> str | None:
    return tenant_id or None


def _own_tenant(request: TenantRequest, tenant_id: FromQuery[str | None] = None) -> str:
    if tenant_id and tenant_id != request.auth.tenant.id:
        raise NotFoundError("'tenant_id' is not that of this key's tenant.", param="tenant_id")
    return request.auth.tenant.id


OPERATOR_SCOPE = {
    "actor": Provide(_operator, sync_to_thread=False),
    "tenant_scope": Provide(_any_tenant, sync_to_thread=False),
    "is_operator": Provide(lambda: True, sync_to_thread=False),
}
ACCOUNT_SCOPE = {
    "actor": Provide(_key, sync_to_thread=False),
    "tenant_scope": Provide(_own_tenant, sync_to_thread=False),
    "is_operator": Provide(lambda: False, sync_to_thread=False),
}
