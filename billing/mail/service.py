"""Queueing mails, and the record of what became of them."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, func, select

from saltgate.billing.accounts.repository import of_tenant
from saltgate.billing.core.ids import new_id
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
    expires_at = link.expires_at if link else tx.now + TRIED_FOR
    subject, recipient = " ".join(letter.subject.split()), recipient.strip().lower()
    mail = Mail(
        new_id("mail", tx.now), kind, tenant_id, recipient, subject, "queued", None, tx.now, expires_at, None
    )
    of_link = {"link_purpose": link and link.purpose, "link_subject": link and link.subject}
    if not await tx.add_new(mails, **values_of(mail), **of_link, letter=letter, occasion=occasion or mail.id):
        return None
    await enqueue(tx, "mail", mail.id, tenant_id)
    return mail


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
