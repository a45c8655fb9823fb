"""The domains whose people a provider may sign in. Anybody can name one, so it counts only once confirmed."""

from contextlib import suppress

from msgspec.structs import replace
from sqlalchemy import select

from saltgate.billing.accounts.audit import Action, audit
from saltgate.billing.accounts.credentials import new_secret
from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError
from saltgate.billing.core.ids import new_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.core.urls import DOMAIN
from saltgate.billing.users import rules
from saltgate.billing.users.schemas import Domain, Provider
from saltgate.billing.users.tables import domains, providers

_LOOK_UP_SECONDS = 5
_IS_CONFIRMED = domains.c.confirmed_at.is_not(None)


def checked_domain(text: str) -> str:
    if not (text.isascii() and DOMAIN.fullmatch(name := text.strip().lower())):
        problem = f"must be names such as example.com, in ASCII and without a wildcard; not {text!r}."
        raise InvalidInputError.of("domains", problem)
    return name


async def domains_of(tx: Transaction, provider: Provider) -> list[Domain]:
    return sorted(
        await tx.all(domains, Domain, domains.c.provider_id == provider.id), key=lambda one: one.name
    )


async def set_domains(tx: Transaction, provider: Provider, names: list[str]) -> None:
    """Those that stay keep their confirmation. The operator's own need none."""
    await tx.delete(domains, domains.c.provider_id == provider.id, domains.c.name.not_in(names))
    confirmed_at = None if provider.tenant_id else tx.now
    for name in set(names) - {one.name for one in await domains_of(tx, provider)}:
        record = f"_saltgate.{name}", new_secret("saltgate-domain=")
        await tx.add(domains, Domain(new_id("dom", tx.now), provider.id, name, *record, confirmed_at))


async def providers_for(tx: Transaction, email: str) -> list[Provider]:
    """The providers that may sign in this address. A company may have one for each of its tenants."""
    its = domains.c.name == email.rpartition("@")[2].lower(), _IS_CONFIRMED
    return await tx.all(providers, Provider, providers.c.id.in_(select(domains.c.provider_id).where(*its)))


async def is_any_confirmed(tx: Transaction) -> bool:
    return bool(await tx.all(domains, Domain, _IS_CONFIRMED, limit=1))


async def get_domain(tx: Transaction, tenant_id: str, name: str) -> Domain:
    provider = await rules.find_provider(tx, tenant_id)
    for domain in await domains_of(tx, provider) if provider else []:
        if domain.name == name.lower():
            return domain
    raise NotFoundError(f"This tenant has no provider with the domain {name!r}.")


async def confirm_domain(tx: Transaction, tenant_id: str, name: str, *, proof: str | None = None) -> Domain:
    """Confirm a domain on the operator's word, or by the `proof` that `find_proof` gave."""
    await rules.lock_settings(tx, tenant_id)
    domain = await get_domain(tx, tenant_id, name)
    if proof not in (None, domain.txt_value):
        raise ConflictError(f"{domain.name} was added anew meanwhile, and needs its new record.")
    if domain.confirmed_at:
        return domain
    if not proof and await providers_for(tx, domain.name):
        tx.warn("shared_domain", f"{domain.name} leads to another provider too. Its people will choose one.")
    await tx.save(domains, domain := replace(domain, confirmed_at=tx.now))
    action: Action = "sign_in_domain.prove" if proof else "sign_in_domain.confirm"
    await audit(tx, action, tenant_id, domain.id, name=domain.name)
    return domain


async def find_proof(domain: Domain) -> str:
    """Look for the domain's TXT record. The error says nothing of what was found, which may be private."""
    from dns.asyncresolver import resolve
    from dns.exception import DNSException

    with suppress(DNSException):
        records = await resolve(f"{domain.txt_name}.", "TXT", lifetime=_LOOK_UP_SECONDS)
        if any(b"".join(one.strings) == domain.txt_value.encode() for one in records):
            return domain.txt_value
    raise ConflictError(
        f"{domain.txt_name} has no TXT record with {domain.txt_value}. A new record can take a while to show."
    )
