"""Who in a tenant gets its mail."""

from collections.abc import Collection

from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.schemas import Letter
from saltgate.billing.mail.service import queue_mail
from saltgate.billing.users.repository import list_users
from saltgate.billing.users.schemas import Role

_ROLES: Collection[Role] = "owner", "billing"


async def recipients_of(tx: Transaction, tenant: Tenant) -> list[str]:
    """The tenant's own address, and its owners and billing users. An invitation alone makes nobody one."""
    joined = [one.email for one in await list_users(tx, tenant.id) if one.joined_at and one.role in _ROLES]
    return sorted({address.lower() for address in (tenant.email, *joined) if address})


async def mail_tenant(tx: Transaction, kind: str, tenant: Tenant, letter: Letter, occasion: str) -> None:
    """Queue the letter for each of the tenant's recipients that has not had one for this `occasion`."""
    for recipient in await recipients_of(tx, tenant):
        await queue_mail(tx, kind, recipient, letter, tenant_id=tenant.id, occasion=f"{tenant.id} {occasion}")
