"""Setting up a provider. The operator has one at most, and so has each tenant."""

import re
from urllib.parse import urlsplit

from msgspec import UNSET
from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError
from saltgate.billing.core.fields import checked_label
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.registry import check_all_servers_have
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.urls import CONSOLE_PREFIX, checked_http_url
from saltgate.billing.users import repository, rules
from saltgate.billing.users.oidc.domains import checked_domain, domains_of, set_domains
from saltgate.billing.users.oidc.schemas import ProviderSettings, SignInSettings
from saltgate.billing.users.schemas import Provider
from saltgate.billing.users.tables import domains, identities, providers

_SCOPE = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, 3.3
_LOOPBACK = "localhost", "127.0.0.1", "::1"
_SHARED_FIELDS = "issuer", "client_id", "scopes", "role_claim", "roles", "default_role"


def redirect_uri(public_url: str, tenant_id: str | None) -> str:
    """Each provider has its own, so that none can have another's code sent on to it (RFC 9700, 4.4)."""
    return f"{public_url}{CONSOLE_PREFIX}/sign-in/callback/{tenant_id or rules.OPERATOR}"


def checked_provider_url(text: str, what: str, param: str | None = None) -> str:
    parts = urlsplit(url := checked_http_url(text, what, is_base=False, param=param))
    if (parts.scheme != "https" and parts.hostname not in _LOOPBACK) or "@" in parts.netloc:
        raise InvalidInputError(f"{what} must start with https://, and have no user name.", param=param)
    return url


async def get_sign_in(tx: Transaction, tenant_id: str | None, public_url: str | None) -> SignInSettings:
    if tenant_id:
        await get_tenant(tx, tenant_id)
    required, provider = await rules.get_rules(tx, tenant_id), await rules.find_provider(tx, tenant_id)
    return SignInSettings(
        tenant_id,
        required.requires_codes,
        required.requires_provider,
        await rules.are_passwords_off(tx, tenant_id),
        provider,
        await domains_of(tx, provider) if provider else [],
        redirect_uri(public_url, tenant_id) if public_url else None,
    )


async def settings_of(tx: Transaction, provider: Provider) -> ProviderSettings:
    """What would set the provider up as it is, but for its secret."""
    shared = {name: getattr(provider, name) for name in _SHARED_FIELDS}
    return ProviderSettings(domains=[one.name for one in await domains_of(tx, provider)], **shared)


async def encrypted_secret_of(tx: Transaction, provider: Provider) -> str:
    return str(await tx.scalar_one(select(providers.c.encrypted_secret).where(providers.c.id == provider.id)))


async def set_provider(
    tx: Transaction, tenant_id: str | None, given: ProviderSettings, cipher: Cipher
) -> Provider:
    new = _checked(given)
    await rules.lock_settings(tx, tenant_id)
    old = await rules.find_provider(tx, tenant_id)
    before = await settings_of(tx, old) if old else None
    if old and new == before:
        return old
    secret = await _secret_to_store(tx, old, new, cipher)
    shared = {name: getattr(new, name) for name in _SHARED_FIELDS}
    provider = Provider(old.id if old else new_id("idp", tx.now), tenant_id, tested_at=None, **shared)
    if old:
        await _keep_a_way_in(tx, tenant_id)
        if await rules.are_passwords_off(tx, tenant_id):
            tx.warn("passwords_on", "Passwords work again until an owner has signed in with these settings.")
        if old.issuer != new.issuer:
            await _unbind_accounts(tx, old)
        await tx.save(providers, provider, encrypted_secret=secret)
    else:
        await tx.add(providers, provider, encrypted_secret=secret)
    await set_domains(tx, provider, new.domains)
    if new.default_role == "owner":
        tx.warn("all_own", f"Anybody at {', '.join(new.domains)} whom no value matches becomes an owner.")
    await audit(tx, "sign_in_provider.set", tenant_id, provider.id, new, before=before, name=new.issuer)
    return provider


async def remove_provider(tx: Transaction, tenant_id: str | None) -> Provider:
    """Accounts stay. Those that the provider made need a link to get a password."""
    await rules.change_rules(tx, tenant_id, rules.RulesChange(requires_provider=False))
    if not (provider := await rules.find_provider(tx, tenant_id)):
        raise NotFoundError("There is no provider here.")
    await _keep_a_way_in(tx, tenant_id)
    before = await settings_of(tx, provider)
    await audit(tx, "sign_in_provider.remove", tenant_id, provider.id, before=before, name=provider.issuer)
    await _unbind_accounts(tx, provider)
    await tx.delete(domains, domains.c.provider_id == provider.id)
    await tx.delete(providers, providers.c.id == provider.id)
    return provider


async def _secret_to_store(
    tx: Transaction, old: Provider | None, new: ProviderSettings, cipher: Cipher
) -> str:
    if new.client_secret is not UNSET:
        await check_all_servers_have(tx, cipher)
        return cipher.encrypt(checked_label(new.client_secret, "client_secret"))
    if old and (old.issuer, old.client_id) == (new.issuer, new.client_id):
        return await encrypted_secret_of(tx, old)
    # A stored secret that went to a new issuer would be a way to see it again.
    raise InvalidInputError.of("client_secret", "must be given with a new issuer or client.")


async def _keep_a_way_in(tx: Transaction, tenant_id: str | None) -> None:
    """Before a provider is changed or removed, an owner must have a password to fall back on."""
    owners = [one for one in await repository.list_users(tx, tenant_id) if one.role == "owner"]
    if not owners or [one for one in owners if await repository.password_hash_of(tx, one.id)]:
        return
    problem = "No owner has a password, so without a working provider no owner could sign in."
    if any(one.actor == tx.actor for one in owners):
        raise ConflictError(f"{problem} First allow passwords, and give an owner one with a new link.")
    tx.warn("no_password", problem)


async def _unbind_accounts(tx: Transaction, provider: Provider) -> None:
    """A subject means nothing at another issuer."""
    await tx.delete(identities, identities.c.provider_id == provider.id)
    if ended := await repository.end_sessions_by_method(tx, provider.tenant_id, "provider"):
        tx.warn("sessions_end", f"This ends the sessions that began at {provider.issuer}: {ended:,}.")


def _checked(given: ProviderSettings) -> ProviderSettings:
    if "?" in (issuer := checked_provider_url(given.issuer, "'issuer'", "issuer")):
        raise InvalidInputError.of("issuer", "must have no query.")
    if not all(map(_SCOPE.fullmatch, given.scopes)):
        raise InvalidInputError.of("scopes", "must each be one word, in ASCII.")
    if not (given.roles or given.default_role):
        raise InvalidInputError.of("roles", "or 'default_role' must give a role, or nobody could sign in.")
    return replace(
        given,
        issuer=issuer,
        client_id=checked_label(given.client_id, "client_id"),
        domains=sorted(set(map(checked_domain, given.domains))),
        role_claim=checked_label(given.role_claim, "role_claim"),
        roles={checked_label(value, "roles"): role for value, role in given.roles.items()},
    )
