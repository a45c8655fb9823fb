from typing import Annotated

from litestar import Router, post
from litestar.params import JSONBody
from msgspec import Meta, Struct

from saltgate.billing.metering.attribution.erasure import EndUserErasure
from saltgate.billing.operations import erasure
from saltgate.gateway.admin.scope import PATH_SCOPE, Actor, OneTenant
from saltgate.gateway.http.access import NEEDS_MANAGEMENT_KEY
from saltgate.gateway.http.dependencies import InjectedServices


class EndUserToErase(Struct, frozen=True, forbid_unknown_fields=True):
    """The name is in the body, so that no proxy's log has it."""

    end_user: Annotated[str, Meta(min_length=1)]


@post("/end-users/erase", status_code=200)
async def erase_end_user(
    services: InjectedServices, actor: Actor, tenant_scope: OneTenant, data: JSONBody[EndUserToErase]
) -> EndUserErasure:
    """Take an end user's name off all usage, which then counts under "(others)". It cannot be undone."""
    erased = await erasure.erase_end_user(services.database, tenant_scope, data.end_user, actor)
    await services.catalog.refresh()
    return erased


operator_router = Router(
    "/tenants/{tenant_id:str}", route_handlers=[erase_end_user], dependencies=PATH_SCOPE, tags=["Tenants"]
)
account_router = Router("/", route_handlers=[erase_end_user], opt=NEEDS_MANAGEMENT_KEY)
