"""Sends the queued mails."""

from email.message import EmailMessage

from msgspec import Struct

from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.documents.content import DocumentContent
from saltgate.billing.invoices.documents.service import document_content, render
from saltgate.billing.invoices.repository import get_credit_note, get_invoice
from saltgate.billing.mail.composing import compose
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.mail.links import new_token
from saltgate.billing.mail.schemas import Letter, Mail
from saltgate.billing.mail.service import operator_name
from saltgate.billing.mail.smtp import SmtpClient, UndeliverableError
from saltgate.billing.mail.tables import mails
from saltgate.billing.outbox.messages import DeliveryError, OutboxMessage


class _Content(Struct, frozen=True):
    letter: Letter
    link_subject: str | None


class MailSender:
    def __init__(self, database: Database, config: MailConfig) -> None:
        self._database = database
        self._config = config
        self._smtp = SmtpClient(config)

    async def send(self, message: OutboxMessage) -> None:
        """No transaction is open while the mail server is waited for."""
        this = mails.c.id == message.subject
        async with self._database.write() as tx:
            if (mail := await tx.first(mails, Mail, this, mails.c.status == "queued")) is None:
                return
            content = await tx.get(mails, _Content, mail.id)
            if mail.expires_at <= tx.now or (mail.has_link and not content.link_subject):
                await tx.update(mails, this, status="expired")
                return
            token = await new_token(tx, mail.id) if mail.has_link else None
            operator = await operator_name(tx)
            document = await _document(tx, content.letter.document_id)
        try:
            await self._smtp.send(await self._composed(mail, content.letter, operator, token, document))
        except DeliveryError as error:
            is_for_good = isinstance(error, UndeliverableError)
            cause = str(error).replace(token, "***") if token else str(error)  # a filter may quote the link
            async with self._database.write() as tx:
                await tx.update(mails, this, status="refused" if is_for_good else "queued", error=cause)
            if not is_for_good:
                raise DeliveryError(cause, refused=error.refused) from None
        else:
            async with self._database.write() as tx:
                await tx.update(mails, this, status="sent", sent_at=tx.now, error=None)

    async def _composed(
        self, mail: Mail, letter: Letter, operator: str, token: str | None, document: DocumentContent | None
    ) -> EmailMessage:
        try:
            message = compose(self._config, mail, letter, operator, token)
        except ValueError as error:
            raise UndeliverableError(str(error)) from None
        if document:
            pdf = await render(document, "pdf")
            message.add_attachment(pdf.content, "application", "pdf", filename=pdf.file_name)
        return message


async def _document(tx: Transaction, document_id: str | None) -> DocumentContent | None:
    if document_id is None:
        return None
    if document_id.startswith("cn_"):
        return await document_content(tx, await get_credit_note(tx, document_id))
    return await document_content(tx, await get_invoice(tx, document_id))
