"""Who has an account. Each change takes the installation's lock, so that checks and changes cannot cross."""

from datetime import timedelta

from msgspec.structs import replace

from billing.accounts.credentials import hash_secret, new_secret
from billing.accounts.repository import get_tenant, get_tenant_locked
from billing.audit.repository import audit
from billing.errors import ConflictError, InvalidInputError
from billing.fields import checked_label, optional_email
from billing.ids import new_id
from billing.store.installation import next_revision
from billing.store.transaction import Transaction
from billing.users import repository
from billing.users.schemas import Link, NewUser, Role, User
from billing.users.tables import users

LINK_LIFE = timedelta(days=7)


async def invite_user(tx: Transaction, new: NewUser) -> Link:
    if new.tenant_id:
        await get_tenant_locked(tx, new.tenant_id)
    await next_revision(tx)
    user = User(
        new_id("user", tx.now),
        await _free_email(tx, new.email, for_operator=not new.tenant_id),
        new.role,
        new.tenant_id,
        tx.now,
        None,
        None,
    )
    await tx.add(users, user)
    await audit(tx, "user.invite", user.tenant_id, user.id, _terms(user))
    return await _new_link(tx, user)


async def invite_first_owner(tx: Transaction) -> Link | None:
    """Only while there is no owner. The links of earlier starts work too, until one is used."""
    if await _owners(tx):
        return None
    await tx.add(users, user := User(new_id("user", tx.now), None, "owner", None, tx.now, None, None))
    return await _new_link(tx, user)


async def renew_link(tx: Transaction, user_id: str) -> Link:
    """For a lost invitation or password. The user's password works until the link is used."""
    user = await _locked(tx, user_id)
    await audit(tx, "user.link", user.tenant_id, user.id, _terms(user))
    return await _new_link(tx, user)


async def use_link(tx: Transaction, token: str, email: str, password_hash: str) -> User:
    """`email` is for the first owner; any other user has one."""
    await next_revision(tx)
    user = await repository.user_with_link(tx, token)
    user = replace(
        user,
        email=user.email or await _free_email(tx, email, for_operator=False),
        joined_at=user.joined_at or tx.now,
    )
    await set_password(tx, user, password_hash)
    if await _owners(tx):
        await repository.delete_users(tx, users.c.email.is_(None))
    return user


async def set_password(tx: Transaction, user: User, password_hash: str) -> None:
    """It ends the user's sessions, and any link."""
    own = users.update().where(users.c.id == user.id).values(email=user.email, joined_at=user.joined_at)
    await tx.connection.execute(own.values(password_hash=password_hash, link_hash=None, link_expires_at=None))
    await repository.end_sessions(tx, user.id)
    await audit(tx, "user.password", user.tenant_id, user.id, _terms(user))


async def set_role(tx: Transaction, user_id: str, role: Role) -> User:
    user = await _locked(tx, user_id)
    if role != user.role:
        await _step_down(tx, user)
        await tx.save(users, user := replace(user, role=role))
        await audit(tx, "user.update", user.tenant_id, user.id, _terms(user))
    return user


async def sign_out_everywhere(tx: Transaction, user_id: str) -> User:
    user = await _locked(tx, user_id)
    await repository.end_sessions(tx, user.id)
    await audit(tx, "user.sign_out", user.tenant_id, user.id, _terms(user))
    return user


async def remove_user(tx: Transaction, user_id: str) -> User:
    user = await _locked(tx, user_id)
    await _step_down(tx, user)
    await repository.delete_users(tx, users.c.id == user.id)
    await audit(tx, "user.remove", user.tenant_id, user.id, _terms(user))
    return user


async def _locked(tx: Transaction, user_id: str) -> User:
    await next_revision(tx)
    return await repository.get_user(tx, user_id)


async def _new_link(tx: Transaction, user: User) -> Link:
    user, token = replace(user, link_expires_at=tx.now + LINK_LIFE), new_secret("")
    await tx.save(users, user, link_hash=hash_secret(token), link_made_by=tx.actor)
    return Link(user, token)


async def _free_email(tx: Transaction, given: str, *, for_operator: bool) -> str:
    email = (optional_email(checked_label(given, "email"), "email") or "").lower()
    if holder := await repository.find_user(tx, email):
        tenant = await get_tenant(tx, holder.tenant_id) if for_operator and holder.tenant_id else None
        where = f", in the portal of {tenant.name}" if tenant else ""
        raise InvalidInputError(f"{email} has an account or an invitation already{where}.", param="email")
    return email


async def _owners(tx: Transaction) -> list[User]:
    return [one for one in await repository.list_users(tx, None) if one.role == "owner" and one.joined_at]


async def _step_down(tx: Transaction, leaving: User) -> None:
    """Its unused links end, or they would be its way back in."""
    if await _owners(tx) == [leaving]:
        raise ConflictError("This is the only owner. Make somebody else an owner first.")
    its_links = users.update().where(users.c.link_made_by == leaving.actor, users.c.link_hash.is_not(None))
    await tx.connection.execute(its_links.values(link_hash=None, link_expires_at=tx.now))


def _terms(user: User) -> NewUser:
    return NewUser(user.email or "", user.role, user.tenant_id)
