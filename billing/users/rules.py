"""What owners require at sign-in: one-time codes, and their provider in place of passwords.

Passwords are off only while an owner has signed in through the provider as it is now set up. So a mistake in
its settings locks nobody out.
"""

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict
from sqlalchemy import select

from saltgate.billing.accounts.audit import audit
from saltgate.billing.accounts.repository import get_tenant_locked
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.fields import with_changes
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction, replace_existing
from saltgate.billing.users import repository
from saltgate.billing.users.schemas import Provider, SignInRules
from saltgate.billing.users.tables import providers, sign_in_rules

OPERATOR = "operator"  # stands where a tenant's id would


class RulesChange(Struct, frozen=True, forbid_unknown_fields=True):
    requires_codes: bool | UnsetType = UNSET
    requires_provider: bool | UnsetType = UNSET


async def get_rules(tx: Transaction, tenant_id: str | None) -> SignInRules:
    query = select(*sign_in_rules.c[SignInRules.__struct_fields__])
    row = (await tx.connection.execute(query.where(sign_in_rules.c.place == (tenant_id or OPERATOR)))).first()
    return SignInRules(*row or ())


async def find_provider(tx: Transaction, tenant_id: str | None) -> Provider | None:
    return await tx.first(providers, Provider, providers.c.tenant_id == tenant_id)


async def are_passwords_off(tx: Transaction, tenant_id: str | None) -> bool:
    provider = await find_provider(tx, tenant_id)
    return bool(provider and provider.tested_at) and (await get_rules(tx, tenant_id)).requires_provider


async def lock_settings(tx: Transaction, tenant_id: str | None) -> None:
    """Check that the tenant exists, and keep out sign-ins and other changes until commit."""
    if tenant_id:
        await get_tenant_locked(tx, tenant_id)
    await lock_installation(tx)


async def change_rules(tx: Transaction, tenant_id: str | None, change: RulesChange) -> SignInRules:
    await lock_settings(tx, tenant_id)
    before = await get_rules(tx, tenant_id)
    if (rules := with_changes(before, change)) == before:
        return rules
    place = tenant_id or OPERATOR
    await tx.connection.execute(tx.upsert(sign_in_rules, replace_existing), {"place": place, **asdict(rules)})
    if rules.requires_provider and not before.requires_provider:
        await _begin_requiring_provider(tx, tenant_id)
    await audit(
        tx,
        "sign_in_rules.update",
        tenant_id,
        place,
        rules,
        before=before,
        name=None if tenant_id else "Operators",
    )
    return rules


async def end_password_sessions(tx: Transaction, tenant_id: str | None) -> int:
    return await repository.end_sessions_by_method(tx, tenant_id, "password", "link")


async def _begin_requiring_provider(tx: Transaction, tenant_id: str | None) -> None:
    if not (provider := await find_provider(tx, tenant_id)):
        raise ConflictError("There is no provider to require. Set one up first.", param="requires_provider")
    if not provider.tested_at:
        tx.warn("untested", "Passwords go on working until an owner has signed in through the provider.")
    elif ended := await end_password_sessions(tx, tenant_id):
        tx.warn("sessions_end", f"This ends the sessions that began with a password or a link: {ended:,}.")
