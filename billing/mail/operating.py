"""The mails that an operator asks for."""

from msgspec import Struct

from saltgate.billing.accounts.audit import audit
from saltgate.billing.core.errors import ConflictError
from saltgate.billing.core.fields import Label, checked_label, optional_email
from saltgate.billing.core.store.installation import sends_mail
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.mail.schemas import Button, Letter, Mail
from saltgate.billing.mail.service import TRIED_FOR, queue_mail
from saltgate.billing.mail.tables import mails
from saltgate.billing.outbox.messages import enqueue

TEST_LETTER = Letter(
    "A test mail from Saltgate",
    ["Mail works. Check that the link below opens the console."],
    Button("Open the console", ""),
)


class Addressee(Struct, frozen=True, forbid_unknown_fields=True):
    recipient: Label

    def checked(self) -> str:
        return optional_email(checked_label(self.recipient, "recipient"), "recipient") or ""


async def queue_test_mail(tx: Transaction, to: Addressee) -> Mail:
    await _check_mail_is_on(tx)
    mail = await queue_mail(tx, "test", to.checked(), TEST_LETTER)
    assert mail
    await audit(tx, "mail.test", None, mail.id, to, name=mail.subject)
    return mail


async def retry_mail(tx: Transaction, mail_id: str) -> Mail:
    """Queue again a mail that was refused or has expired."""
    await _check_mail_is_on(tx)
    mail = await tx.get(mails, Mail, mail_id)
    if mail.has_link:
        raise ConflictError("This mail has a single-use link. Make a new link instead.")
    failed = mails.c.id == mail.id, mails.c.status.in_(("refused", "expired"))
    if not await tx.update(mails, *failed, status="queued", expires_at=tx.now + TRIED_FOR):
        raise ConflictError(f"This mail is {mail.status} already.")
    await enqueue(tx, "mail", mail.id, mail.tenant_id)
    await audit(tx, "mail.retry", mail.tenant_id, mail.id, Addressee(mail.recipient), name=mail.subject)
    return await tx.get(mails, Mail, mail.id)


async def _check_mail_is_on(tx: Transaction) -> None:
    if not await sends_mail(tx):
        raise ConflictError("This server sends no mail. Start it with --smtp-url and --public-url.")
