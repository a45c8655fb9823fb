"""From the claims that a provider vouches for, to an account of that provider's tenant and its role."""

from collections.abc import Mapping
from dataclasses import replace as replace_fields
from typing import Any

from msgspec.structs import replace

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.errors import ConflictError, ForbiddenError, InvalidInputError
from saltgate.billing.core.fields import optional_email
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.users import repository, rules, service, sessions
from saltgate.billing.users.oidc.domains import providers_for
from saltgate.billing.users.schemas import ROLE_NAMES, Identity, NewUser, Provider, Role, SignInClient, User
from saltgate.billing.users.tables import identities, providers, users

Claims = Mapping[str, Any]

_LONGEST_EMAIL, _LONGEST_SUBJECT = 200, 255


def claim_at(claims: Claims, name: str) -> Any:
    """The claim of that name, or else at that path, such as Keycloak's `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, rest = name.partition(".")
    return claim_at(inner, rest) if isinstance(inner := claims.get(outer), dict) else None


async def sign_in(tx: Transaction, provider: Provider, claims: Claims, client: SignInClient) -> str:
    """Sign in whom the checked `claims` name, and return the secret for the browser to keep."""
    await rules.lock_settings(tx, provider.tenant_id)
    current = await rules.find_provider(tx, provider.tenant_id)
    if not current or replace(current, tested_at=None) != replace(provider, tested_at=None):
        raise ConflictError("The provider's settings were changed meanwhile. Start again.")
    email = _verified_email(claims)
    if current not in await providers_for(tx, email):
        raise ForbiddenError(f"{email} is not in a domain that is confirmed for this provider.")
    if not (role := _role_of(provider, claims)):
        raise ForbiddenError(f"The provider gives {email} no role here. Ask an owner for access.")
    tx = replace_fields(tx, actor=f"provider:{provider.issuer}")
    user = await _with_role(tx, await _account(tx, provider, _subject(claims), email, role), role)
    if role == "owner" and not current.tested_at:
        await tx.update(providers, providers.c.id == provider.id, tested_at=tx.now)
        if await rules.are_passwords_off(tx, provider.tenant_id):
            await rules.end_password_sessions(tx, provider.tenant_id)
    return await sessions.admit(tx, user, client, "provider")


async def bound_users(tx: Transaction, provider: Provider) -> set[str]:
    return {
        one.user_id for one in await tx.all(identities, Identity, identities.c.provider_id == provider.id)
    }


async def _account(tx: Transaction, provider: Provider, subject: str, email: str, role: Role) -> User:
    """The account that is bound to the subject. The first time, that is the address's, or a new one."""
    found = await repository.users_with_email(tx, email)
    user = next((one for one in found if one.tenant_id == provider.tenant_id), None)
    its = identities.c.provider_id == provider.id, identities.c.subject == subject
    identity = await tx.first(identities, Identity, *its)
    if user and await tx.first(identities, Identity, identities.c.user_id == user.id) != identity:
        raise ForbiddenError(f"{email} has an account here that is somebody else's. An owner can remove it.")
    if identity:
        return user or await _with_email(tx, await repository.get_user(tx, identity.user_id), email)
    if user:
        user = replace(user, joined_at=user.joined_at or tx.now, link_expires_at=None)
        await tx.save(users, user, link_hash=None)
    else:
        user = User(new_id("user", tx.now), email, role, provider.tenant_id, tx.now, tx.now, None)
        await tx.add(users, user)
    await tx.add(identities, Identity(new_id("idn", tx.now), user.id, provider.id, subject))
    await audit(tx, "user.bind", user.tenant_id, user.id, NewUser(email, user.role, user.tenant_id))
    if provider.tenant_id is None and role == "owner":
        await repository.delete_users(tx, users.c.email.is_(None))  # the links for a first owner
    return user


async def _with_email(tx: Transaction, before: User, email: str) -> User:
    """Follow a change of address. A link that went to the old one must not outlive it."""
    await tx.save(users, user := replace(before, email=email, link_expires_at=None), link_hash=None)
    await service.end_mailed_links(tx, user.id)
    await tx.update(users, users.c.link_made_by == before.actor, link_made_by=user.actor)
    await audit(
        tx, "user.update", user.tenant_id, user.id, NewUser(email, user.role, user.tenant_id), before=before
    )
    return user


async def _with_role(tx: Transaction, user: User, role: Role) -> User:
    if role == user.role:
        return user
    everyone = await repository.list_users(tx, user.tenant_id)
    if [one.id for one in everyone if one.role == "owner" and one.joined_at] == [user.id]:
        raise ForbiddenError(
            f"The provider gives {user.email} the role {ROLE_NAMES[role]}, which would leave no owner. "
            "Have it give the role Owner to somebody first."
        )
    return (await service.set_role(tx, user.id, role)).user


def _verified_email(claims: Claims) -> str:
    email = claims.get("email")
    try:
        is_plain = isinstance(email, str) and email.isascii() and len(email) <= _LONGEST_EMAIL
        address = optional_email(email, "email") if is_plain else None
    except InvalidInputError:
        address = None
    if not address:
        raise ForbiddenError("The provider gave no email address in ASCII, in the claim 'email'.")
    # Cognito sends the word as text, and Entra ID has a claim of its own.
    verified = claims.get("email_verified", claims.get("xms_edov"))
    if verified is not True and verified != "true":
        raise ForbiddenError(f"The provider does not say that {address} is verified.")
    return address.lower()


def _subject(claims: Claims) -> str:
    subject = claims.get("sub")
    if not (isinstance(subject, str) and 0 < len(subject) <= _LONGEST_SUBJECT and subject.isprintable()):
        raise ForbiddenError("The provider gave no valid claim 'sub'.")
    return subject


def _role_of(provider: Provider, claims: Claims) -> Role | None:
    claim = claim_at(claims, provider.role_claim)
    values = claim if isinstance(claim, list) else [claim]
    given = {provider.roles.get(one) for one in values if isinstance(one, str)}
    return next((role for role in ROLE_NAMES if role in given), provider.default_role)
