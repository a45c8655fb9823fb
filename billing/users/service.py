"""Inviting and changing users. Each change takes the installation's lock, so that none can cross a check."""

from datetime import timedelta

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.credentials import hash_secret, new_secret
from saltgate.billing.accounts.repository import get_tenant, get_tenant_locked
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, optional_email
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.installation import next_revision, sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.links import end_links
from saltgate.billing.users import invitations, repository, rules
from saltgate.billing.users.invitations import INVITATION
from saltgate.billing.users.schemas import ROLE_NAMES, NewUser, PasswordLink, Role, User, UserChange
from saltgate.billing.users.tables import users
from saltgate.billing.users.throttle import note_new_password

LINK_LIFE = timedelta(days=7)
RESET = "password_reset"

_MOST_NAMED = 10


async def invite_user(tx: Transaction, new: NewUser) -> PasswordLink:
    if new.tenant_id:
        await get_tenant_locked(tx, new.tenant_id)
    await next_revision(tx)
    email = await _free_email(tx, new.email, new.tenant_id)
    user = User(new_id("user", tx.now), email, new.role, new.tenant_id, tx.now, None, None)
    await tx.add(users, user)
    await audit(tx, "user.invite", user.tenant_id, user.id, _terms(user))
    return await _new_link(tx, user)


async def invite_first_owner(tx: Transaction) -> PasswordLink | None:
    """Make a link for the first owner, if there is none. Earlier links work too, until one is used."""
    if await _owners(tx):
        return None
    await tx.add(users, user := User(new_id("user", tx.now), None, "owner", None, tx.now, None, None))
    return await _new_link(tx, user)


async def renew_link(tx: Transaction, user_id: str) -> PasswordLink:
    """Make a new link, for a lost invitation or password. The old password works until it is used."""
    user = await _locked(tx, user_id)
    await audit(tx, "user.link", user.tenant_id, user.id, _terms(user))
    return await _new_link(tx, user)


async def use_link(tx: Transaction, token: str, email: str, password_hash: str) -> User:
    """Set the password of the link's user. `email` is for the first owner; any other user has one."""
    await next_revision(tx)
    user = await repository.user_with_link(tx, token)
    email = user.email or await _free_email(tx, email, None)
    user = replace(user, email=email, joined_at=user.joined_at or tx.now)
    await set_password(tx, user, password_hash)
    if await _owners(tx):
        await repository.delete_users(tx, users.c.email.is_(None))
    return user


async def set_password(tx: Transaction, user: User, password_hash: str) -> None:
    """Store a new password, and end the user's sessions and any link."""
    own = users.update().where(users.c.id == user.id).values(email=user.email, joined_at=user.joined_at)
    await tx.connection.execute(own.values(password_hash=password_hash, link_hash=None, link_expires_at=None))
    await repository.end_sessions(tx, user.id)
    await end_mailed_links(tx, user.id)
    await note_new_password(tx, user.id)
    await audit(tx, "user.password", user.tenant_id, user.id, _terms(user))


async def end_mailed_links(tx: Transaction, user_id: str) -> None:
    for purpose in (INVITATION, RESET):
        await end_links(tx, purpose, user_id)


async def set_role(tx: Transaction, user_id: str, role: Role) -> UserChange:
    before = await _locked(tx, user_id)
    if role == before.role:
        return UserChange(before)
    ended_links = await _give_up_role(tx, before)
    await tx.save(users, user := replace(before, role=role))
    await audit(tx, "user.update", user.tenant_id, user.id, _terms(user), before=before)
    return UserChange(user, ended_links)


async def sign_out_everywhere(tx: Transaction, user_id: str) -> User:
    user = await _locked(tx, user_id)
    await repository.end_sessions(tx, user.id)
    await audit(tx, "user.sign_out", user.tenant_id, user.id, _terms(user))
    return user


async def remove_user(tx: Transaction, user_id: str) -> UserChange:
    user = await _locked(tx, user_id)
    ended_links = await _give_up_role(tx, user)
    await end_mailed_links(tx, user.id)
    if user.tenant_id and ((await get_tenant(tx, user.tenant_id)).email or "").lower() == user.email:
        problem = "is also the tenant's billing email, and gets its invoices until that is changed."
        tx.warn("still_mailed", f"{user.email} {problem}")
    await audit(tx, "user.remove", user.tenant_id, user.id, _terms(user))
    await repository.delete_users(tx, users.c.id == user.id)
    return UserChange(user, ended_links)


async def place_of(tx: Transaction, tenant_id: str | None) -> str:
    """What a tenant's users sign in to, or the operator's."""
    if tenant_id:
        return f"the portal of {(await get_tenant(tx, tenant_id)).name}"
    seller = (await get_settings(tx)).seller.name
    return f"the operator's console{f' of {seller}' if seller else ''}"


async def account_of(tx: Transaction, user: User) -> str:
    """Whose account this is, with which role and where."""
    return f"{user.email}, with the role {ROLE_NAMES[user.role]} in {await place_of(tx, user.tenant_id)}"


async def _locked(tx: Transaction, user_id: str) -> User:
    await next_revision(tx)
    return await repository.get_user(tx, user_id)


async def _new_link(tx: Transaction, user: User) -> PasswordLink:
    user, token = replace(user, link_expires_at=tx.now + LINK_LIFE), new_secret("")
    await tx.save(users, user, link_hash=hash_secret(token), link_made_by=tx.actor)
    await end_links(tx, INVITATION, user.id)
    account = await account_of(tx, user)
    if are_passwords_off := await rules.are_passwords_off(tx, user.tenant_id):
        problem = "The provider is required, so no password works. It also decides who gets in, and the role."
        tx.warn("passwords_off", problem)
    if not (user.email and await sends_mail(tx)):
        return PasswordLink(user, token, account)
    if is_by_tenant := _acts_in_portal(tx, user):
        await invitations.check_may_invite(tx, user)
    mail = invitations.mail_provider_invitation if are_passwords_off else invitations.mail_invitation
    await mail(tx, user, account)
    return PasswordLink(user, None if is_by_tenant else token, account, is_mailed=True)


def _acts_in_portal(tx: Transaction, user: User) -> bool:
    """Whether the change is made by one of the user's tenant, and not by the operator."""
    return tx.actor.endswith(f"/{user.tenant_id}") if user.tenant_id else False


async def _free_email(tx: Transaction, given: str, tenant_id: str | None) -> str:
    """Check that an address has no account here. Those elsewhere must not show, so they do not count."""
    email = (optional_email(checked_label(given, "email"), "email") or "").lower()
    if any(one.tenant_id == tenant_id for one in await repository.users_with_email(tx, email)):
        raise InvalidInputError(f"{email} has an account or an invitation here already.", param="email")
    return email


async def _owners(tx: Transaction, tenant_id: str | None = None) -> list[User]:
    return [
        one for one in await repository.list_users(tx, tenant_id) if one.role == "owner" and one.joined_at
    ]


async def _give_up_role(tx: Transaction, leaving: User) -> str:
    """End the links that the user made, which would let it back in, and name those whom they were for."""
    await _keep_an_owner(tx, leaving)
    its_links = users.c.link_made_by == leaving.actor, users.c.link_expires_at > tx.now
    others = sorted(str(one.email) for one in await tx.all(users, User, *its_links, users.c.id != leaving.id))
    await tx.update(users, *its_links, link_hash=None, link_expires_at=tx.now)
    more = f" and {len(others) - _MOST_NAMED:,} more" if len(others) > _MOST_NAMED else ""
    if named := ", ".join(others[:_MOST_NAMED]) + more:
        tx.warn("links_end", f"This ends the unused links that {leaving.email} made for {named}.")
    return named


async def _keep_an_owner(tx: Transaction, leaving: User) -> None:
    """Only the operator, who can invite another, may leave a tenant without an owner."""
    if await _owners(tx, leaving.tenant_id) != [leaving]:
        return
    problem = f"{leaving.email} is the only owner in {await place_of(tx, leaving.tenant_id)}."
    if leaving.tenant_id is None or _acts_in_portal(tx, leaving):
        raise ConflictError(f"{problem} Make somebody else an owner first; an invited one must have joined.")
    tx.warn("no_owner", f"{problem} Without one, only the operator can manage its keys and users.")


def _terms(user: User) -> NewUser:
    return NewUser(user.email or "", user.role, user.tenant_id)
