from sqlalchemy import ColumnElement, func, select

from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching
from saltgate.billing.sign_up.schemas import Decided, SignUp
from saltgate.billing.sign_up.tables import sign_ups


def _is_application(tx: Transaction) -> ColumnElement[bool]:
    """Anybody can type any address, so the operator sees only those that were verified."""
    return (sign_ups.c.status != "unverified") & (sign_ups.c.expires_at > tx.now)


async def get_application(tx: Transaction, sign_up_id: str) -> SignUp:
    return await tx.get(sign_ups, SignUp, sign_up_id, _is_application(tx))


async def list_applications(
    tx: Transaction, page: PageRequest, status: Decided | None = None
) -> Page[SignUp]:
    return await tx.page(sign_ups, SignUp, page, _is_application(tx), *matching(sign_ups, status=status))


async def count_waiting(tx: Transaction, mailbox_hash: bytes | None = None) -> int:
    waiting = matching(sign_ups, status="waiting", mailbox_hash=mailbox_hash)
    return int(await tx.scalar_one(select(func.count()).where(_is_application(tx), *waiting)))


async def delete_expired_sign_ups(tx: Transaction) -> None:
    await tx.delete(sign_ups, sign_ups.c.expires_at <= tx.now)
