"""Turns what has happened into queued mails, away from the transaction in which it happened."""

from functools import partial

from saltgate.billing.accounts.repository import get_tenant
from saltgate.billing.accounts.schemas import Tenant
from saltgate.billing.accounts.settings import get_settings
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.invoices.repository import get_credit_note, get_invoice
from saltgate.billing.ledger.payments import get_payment
from saltgate.billing.mail.config import MailConfig
from saltgate.billing.mail.schemas import Letter
from saltgate.billing.mail.service import TRIED_FOR
from saltgate.billing.notices.alerts import alert_letter
from saltgate.billing.notices.delivery import MailSender
from saltgate.billing.notices.money import credit_note_letter, payment_letter, void_letter
from saltgate.billing.notices.recipients import mail_tenant
from saltgate.billing.notices.retirements import announce_retirement
from saltgate.billing.outbox.alerts import Alert, alerts
from saltgate.billing.outbox.dispatcher import Dispatcher
from saltgate.billing.outbox.messages import OutboxMessage
from saltgate.billing.users.resets import RESET_LIFE, mail_reset_links


def dispatchers(database: Database, config: MailConfig) -> list[Dispatcher]:
    """Somebody waits for a link, so those do not queue behind a month's invoices."""
    send = MailSender(database, config).send
    return [
        Dispatcher(database, {"password_reset": partial(_reset, database), "link_mail": send}),
        Dispatcher(
            database,
            {
                "notice": partial(_notice, database),
                "retirement": partial(announce_retirement, database),
                "mail": send,
            },
        ),
    ]


async def _reset(database: Database, message: OutboxMessage) -> None:
    async with database.write() as tx:
        if message.due_at > tx.now - RESET_LIFE:
            await mail_reset_links(tx, message.subject)


async def _notice(database: Database, message: OutboxMessage) -> None:
    assert message.tenant_id
    async with database.write() as tx:
        if message.created_at < tx.now - TRIED_FOR:  # mail has been off since
            return
        tenant = await get_tenant(tx, message.tenant_id)
        kind, letter = await _letter_about(tx, message.subject, tenant)
        if letter:
            await mail_tenant(tx, kind, tenant, letter, message.subject)


async def _letter_about(tx: Transaction, subject: str, tenant: Tenant) -> tuple[str, Letter | None]:
    match subject.partition("_")[0]:
        case "alert":
            alert = await tx.get(alerts, Alert, subject)
            return alert.type, await alert_letter(tx, alert, tenant)
        case "inv":
            return "invoice.void", void_letter(await get_invoice(tx, subject))
        case "cn":
            note = await get_credit_note(tx, subject)
            return "credit_note", credit_note_letter(note, await get_invoice(tx, note.invoice_id))
        case _:
            payment = await get_payment(tx, subject)
            return "receipt", payment_letter(payment, tenant, (await get_settings(tx)).zone)
