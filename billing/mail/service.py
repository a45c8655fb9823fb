"""Queueing mails, and the record of what became of them."""

from datetime import datetime, timedelta

from msgspec.structs import replace
from sqlalchemy import ColumnElement, func, select

from saltgate.billing.accounts.brand import get_brand
from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.ids import ids_from, new_id
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Page, PageRequest, Transaction, matching, values_of
from saltgate.billing.mail.schemas import Letter, Mail, MailStatus, SingleUseLink
from saltgate.billing.mail.tables import mail_tokens, mails
from saltgate.billing.outbox.messages import enqueue

TRIED_FOR = timedelta(days=5)
KEPT_FOR = timedelta(days=90)


async def queue_mail(
    tx: Transaction,
    kind: str,
    recipient: str,
    letter: Letter,
    *,
    tenant_id: str | None = None,
    link: SingleUseLink | None = None,
    occasion: str | None = None,
) -> Mail | None:
    """Queue a mail, unless no mail is sent or the recipient has had one for this `occasion`."""
    if not await sends_mail(tx):
        return None
    mail = replace(new_mail(tx.now, kind, recipient, letter), tenant_id=tenant_id)
    if link:
        mail = replace(mail, link_purpose=link.purpose, expires_at=link.expires_at)
    content = {"letter": letter, "link_subject": link and link.subject, "occasion": occasion or mail.id}
    if not await tx.add_new(mails, **values_of(mail), **content):
        return None
    await enqueue(tx, "link_mail" if link else "mail", mail.id, tenant_id)
    return mail


def new_mail(now: datetime, kind: str, recipient: str, letter: Letter) -> Mail:
    to, subject = recipient.strip().lower(), " ".join(letter.subject.split())
    return Mail(
        new_id("mail", now), kind, None, to, subject, "queued", None, now, now + TRIED_FOR, None, None
    )


async def operator_name(tx: Transaction) -> str:
    """What mails and authenticator apps call the operator."""
    brand = await get_brand(tx)
    return brand.name or (await get_settings(tx)).seller.name or brand.title


async def count_undelivered(tx: Transaction) -> int:
    """How many of the last week's mails failed at their last try."""
    failed = mails.c.error.is_not(None), mails.c.id >= ids_from("mail", tx.now - timedelta(days=7))
    return int(await tx.scalar_one(select(func.count()).where(*failed)))


async def count_mails(
    tx: Transaction, kind: str, since: datetime, *, recipient: str | None = None, tenant_id: str | None = None
) -> int:
    theirs = matching(mails, kind=kind, recipient=recipient, tenant_id=tenant_id)
    return int(await tx.scalar_one(select(func.count()).where(*theirs, mails.c.created_at > since)))


async def list_mails(
    tx: Transaction, page: PageRequest, *, tenant_id: str | None = None, status: MailStatus | None = None
) -> Page[Mail]:
    theirs = await of_tenant(tx, mails, tenant_id)
    return await tx.page(mails, Mail, page, *theirs, *matching(mails, status=status))


async def delete_mails(tx: Transaction, *where: ColumnElement[bool]) -> int:
    await tx.delete(mail_tokens, mail_tokens.c.mail_id.in_(select(mails.c.id).where(*where)))
    return await tx.delete(mails, *where)


async def delete_old_mails(tx: Transaction) -> None:
    await tx.update(mails, mails.c.status == "queued", mails.c.expires_at <= tx.now, status="expired")
    await delete_mails(tx, mails.c.expires_at < tx.now - KEPT_FOR)
