"""The operator's view of the mails that were queued, and what became of them."""

from typing import cast, get_args

from saltgate.admin_ui.access import OPERATOR_BILLING, OPERATOR_OWNERS, OPERATORS
from saltgate.admin_ui.forms.fields import Email
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.accounts.repository import NamesById
from saltgate.billing.mail.operating import Addressee, queue_test_mail, retry_mail
from saltgate.billing.mail.schemas import MailStatus
from saltgate.billing.mail.service import list_mails


@view("/mail", OPERATORS)
async def show_mails(visit: Visit) -> Page:
    status = cast(MailStatus | None, visit.chosen("status", get_args(MailStatus)))
    async with visit.read() as tx:
        page = await list_mails(tx, visit.page_request, tenant_id=visit.tenant_filter, status=status)
        return visit.show("mail.html", page=page, names=await NamesById.read(tx, None))


@form_view("/mail/test", OPERATOR_OWNERS)
async def send_test(visit: Visit) -> Page:
    to = Email("recipient", "To", required=True, is_wide=True)
    form = Form(
        "Send a test mail", [to], submit="Send", back="/mail", initial={"recipient": visit.user.email}
    )
    return await visit.save(
        form,
        lambda tx: queue_test_mail(tx, form.new(Addressee)),
        lambda mail: f"A test mail to {mail.recipient} is queued. Reload to see what became of it.",
    )


@view("/mail/{mail_id}/retry", OPERATOR_BILLING, "POST")
async def retry(visit: Visit, mail_id: str) -> Page:
    async with visit.change() as tx:
        mail = await retry_mail(tx, mail_id)
    return visit.go("/mail", f"The mail to {mail.recipient} is queued again.")
