"""Who is asking, as dependencies. A handler that takes `tenant_scope` serves operators and tenants alike."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from litestar import Request
from litestar.di import NamedDependency, Provide
from litestar.params import FromPath, FromQuery, SkipValidation
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.warnings import ChangeWarning
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[Concatenate[Transaction, P], Awaitable[T]]

Actor = NamedDependency[str]
IsOperator = NamedDependency[bool]
TenantScope = NamedDependency[str | None]  # `None` is all tenants
OneTenant = NamedDependency[str]
Warnings = list[ChangeWarning] | UnsetType  # left out of an answer that has none


@dataclass(frozen=True)
class Transactions:
    """Runs a function of billing's in a transaction of its own. Changes are audited as `actor`'s."""

    services: InjectedServices
    actor: Actor

    async def read(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async with self.services.database.read() as tx:
            return await work(tx, *args, **kwargs)

    async def change(self, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async with self.services.change(self.actor) as tx:
            return await work(tx, *args, **kwargs)

    async def change_with_warnings(
        self, answer: Callable[..., T], work: Work[P, Struct], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`answer` is the result's struct with one more field, `warnings`."""
        async with self.services.change(self.actor) as tx:
            return answer(**asdict(await work(tx, *args, **kwargs)), warnings=tx.warnings or UNSET)


Db = NamedDependency[SkipValidation[Transactions]]


def _operator(request: Request[Any, Any, Any]) -> str:
    return f"admin-key@{request.client.host if request.client else 'unknown'}"


def _key(request: TenantRequest) -> str:
    return f"key:{request.auth.key.id}"


def _any_tenant(tenant_id: FromQuery[str | None] = None) -> str | None:
    return tenant_id or None


def _tenant_in_path(tenant_id: FromPath[str]) -> str:
    return tenant_id


def _own_tenant(request: TenantRequest, tenant_id: FromQuery[str | None] = None) -> str:
    if tenant_id and tenant_id != request.auth.tenant.id:
        raise NotFoundError("'tenant_id' is not that of this key's tenant.", param="tenant_id")
    return request.auth.tenant.id


OPERATOR_SCOPE = {
    "actor": Provide(_operator, sync_to_thread=False),
    "db": Provide(Transactions, sync_to_thread=False),
    "tenant_scope": Provide(_any_tenant, sync_to_thread=False),
    "is_operator": Provide(lambda: True, sync_to_thread=False),
}
PATH_SCOPE = {"tenant_scope": Provide(_tenant_in_path, sync_to_thread=False)}
ACCOUNT_SCOPE = {
    "actor": Provide(_key, sync_to_thread=False),
    "db": Provide(Transactions, sync_to_thread=False),
    "tenant_scope": Provide(_own_tenant, sync_to_thread=False),
    "is_operator": Provide(lambda: False, sync_to_thread=False),
}
