from billing.accounts import repository
from billing.accounts.credentials import ADMIN_KEY_PREFIX, TENANT_KEY_PREFIX, hash_secret, new_secret
from billing.accounts.schemas import ApiKey, IssuedKey, NewKey, NewTenant, Tenant
from billing.amounts import Amount
from billing.errors import InvalidInputError
from billing.fields import checked_currency, checked_label
from billing.ids import new_id
from billing.store.transaction import Transaction, values_of


async def create_tenant(tx: Transaction, new: NewTenant) -> Tenant:
    if new.billing != "postpaid":
        raise InvalidInputError(
            "'billing' must be 'postpaid'; prepaid credit is not supported.", param="billing"
        )
    tenant = Tenant(
        id=new_id("ten", tx.now),
        name=checked_label(new.name, "name"),
        currency=checked_currency(new.currency),
        billing=new.billing,
        balance=Amount(),
        created_at=tx.now,
    )
    await repository.add_tenant(tx, tenant)
    return tenant


async def issue_key(tx: Transaction, tenant_id: str, new: NewKey) -> IssuedKey:
    tenant = await repository.get_tenant(tx, tenant_id)
    secret = new_secret(TENANT_KEY_PREFIX)
    key = ApiKey(
        id=new_id("key", tx.now),
        tenant_id=tenant.id,
        name=checked_label(new.name, "name"),
        hint=secret[-4:],
        created_at=tx.now,
        revoked_at=None,
    )
    await repository.add_key(tx, key, hash_secret(secret))
    return IssuedKey(**values_of(key), secret=secret)


async def revoke_key(tx: Transaction, key_id: str) -> ApiKey:
    """Revoking a key again changes nothing."""
    await repository.mark_revoked(tx, key_id)
    return await repository.get_key(tx, key_id)


async def replace_admin_key(tx: Transaction) -> str:
    """Returns the new secret. The old one stops working."""
    secret = new_secret(ADMIN_KEY_PREFIX)
    await repository.set_admin_key_hash(tx, hash_secret(secret))
    return secret
