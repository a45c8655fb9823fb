"""The users of the console and of tenants' portals."""

from litestar import Router, delete, get, patch, post
from litestar.params import FromPath, JSONBody
from msgspec import UNSET, Struct

from saltgate.admin_ui.paths import join_url
from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.core.store.transaction import Page, Transaction, values_of
from saltgate.billing.users import codes, repository, service
from saltgate.billing.users.schemas import NewUser, PasswordLink, Role, User
from saltgate.billing.users.tables import users
from saltgate.gateway.admin.scope import Actor, Db, TenantScope, Warnings
from saltgate.gateway.http.dependencies import InjectedPage, InjectedServices
from saltgate.gateway.services import Services


class RoleChange(Struct, frozen=True, forbid_unknown_fields=True):
    role: Role


class UserWithLink(User, frozen=True):
    """A user with the `link` that sets its password, once. Without a public URL, that is only a path."""

    link: str
    is_mailed: bool
    warnings: Warnings = UNSET


class ChangedUser(User, frozen=True):
    """A user who was removed or given another role."""

    warnings: Warnings = UNSET


@post("/users")
async def invite_user(services: InjectedServices, actor: Actor, data: JSONBody[NewUser]) -> UserWithLink:
    """Invite a user to a tenant's portal, or without `tenant_id` to the operator's console."""
    async with services.change(actor) as tx:
        return _with_link(services, tx, await service.invite_user(tx, data))


@get("/users")
async def list_users(services: InjectedServices, tenant_scope: TenantScope, page: InjectedPage) -> Page[User]:
    """One tenant's users, or everyone's. The operator's own have no `tenant_id`."""
    async with services.database.read() as tx:
        theirs = await of_tenant(tx, users, tenant_scope)
        return await tx.page(users, User, page, users.c.email.is_not(None), *theirs)


@get("/users/{user_id:str}")
async def get_user(db: Db, user_id: FromPath[str]) -> User:
    return await db.read(repository.get_user, user_id)


@patch("/users/{user_id:str}")
async def change_role(db: Db, user_id: FromPath[str], data: JSONBody[RoleChange]) -> ChangedUser:
    """Give the user another role, and end the links that it made."""

    async def change(tx: Transaction) -> User:
        return (await service.set_role(tx, user_id, data.role)).user

    return await db.change_with_warnings(ChangedUser, change)


@post("/users/{user_id:str}/link", status_code=200)
async def renew_link(services: InjectedServices, actor: Actor, user_id: FromPath[str]) -> UserWithLink:
    """Make a new link, for a lost invitation or password. Any earlier one stops working."""
    async with services.change(actor) as tx:
        return _with_link(services, tx, await service.renew_link(tx, user_id))


@post("/users/{user_id:str}/sign-out", status_code=200)
async def sign_out_user(db: Db, user_id: FromPath[str]) -> User:
    """End all the user's sessions."""
    return await db.change(service.sign_out_everywhere, user_id)


@post("/users/{user_id:str}/reset-codes", status_code=200)
async def reset_codes(db: Db, user_id: FromPath[str]) -> User:
    """Take away the one-time codes of a user who has lost them, and end its sessions."""
    return await db.change(codes.reset_codes, user_id)


@delete("/users/{user_id:str}", status_code=200)
async def remove_user(db: Db, user_id: FromPath[str]) -> ChangedUser:
    """Remove the user, and end its sessions and the links that it made."""

    async def remove(tx: Transaction) -> User:
        return (await service.remove_user(tx, user_id)).user

    return await db.change_with_warnings(ChangedUser, remove)


def _with_link(services: Services, tx: Transaction, link: PasswordLink) -> UserWithLink:
    url = join_url(services.config.public_url or "", link)
    return UserWithLink(
        **values_of(link.user), link=url, is_mailed=link.is_mailed, warnings=tx.warnings or UNSET
    )


router = Router(
    "/",
    route_handlers=[
        *(invite_user, list_users, get_user, change_role),
        *(renew_link, sign_out_user, reset_codes, remove_user),
    ],
    tags=["Users"],
)
